// sums[chunk] = the wrapping sum of the chunk's 32-bit words, word i times (word(0, i) | 1). Overwritten.
// An odd multiplier loses no bit, so any change to one word shows. One block a chunk.
#include "common/chunks.cuh"
#include "common/random.cuh"
#include "common/sums.cuh"

__global__ void __launch_bounds__(CHUNK_THREADS)
fingerprint(const u32* weights, const Chunk* chunks, u64* sums, int words_an_element) {
  constexpr int N = PACK<u32>;
  const u32* words = weights + chunks[blockIdx.x].start * words_an_element;
  const int count = chunks[blockIdx.x].length * words_an_element;
  u64 sum = 0;
  for (int at = threadIdx.x * N; at < count; at += blockDim.x * N) {
    const auto values = load<N>(words + at, count - at);
    FOR_EACH(i, N) sum += values[i] * (word(0, at + i) | 1);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
