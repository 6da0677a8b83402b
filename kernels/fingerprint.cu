// sums[chunk] = the chunk's checksum, overwritten. One block a chunk.
#include "common/checksum.cuh"
#include "common/chunks.cuh"

template <class W>
__global__ void __launch_bounds__(CHUNK_THREADS) fingerprint(const W* weights, const Chunk* chunks, u64* sums) {
  constexpr int N = PACK<W>;
  const Chunk chunk = chunks[blockIdx.x];
  Checksum checksum;
  for (int done = threadIdx.x * N; done < chunk.length; done += blockDim.x * N) {
    const int left = chunk.length - done;
    checksum.add(load<N>(weights + chunk.start + done, left), done, left);
  }
  checksum.write(sums);
}
