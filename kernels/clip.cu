// What is decided when a group closes: its loss, its gradient norm, and whether both are finite.
// All of it stays on the device, for the optimizer's kernel to read.
#include "common/chunks.cuh"
#include "common/sums.cuh"

// total += loss * count. One thread.
template <class W> __global__ void tally(const W* loss, const double* count, double* total, double* flag) {
  *total += *loss * *count;
  flag_unless_finite(*total, flag);
}

// Overwrites one sum for each chunk.
template <class W>
__global__ void __launch_bounds__(CHUNK_THREADS) sum_squares(const W* gradient, const Chunk* chunks, double* squares) {
  constexpr int N = PACK<W>;
  const Chunk chunk = chunks[blockIdx.x];
  W sum = 0;
  for (int at = threadIdx.x * N; at < chunk.length; at += blockDim.x * N) {
    const auto values = load<N>(gradient + chunk.start + at, chunk.length - at);
    sum = add_dot(sum, values, values);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

// limits = (divisor, ceiling) -> verdict = (norm, divisor, factor). One block.
__global__ void __launch_bounds__(CHUNK_THREADS)
clip_factor(const double* squares, const double* limits, double* verdict, double* flag, int chunks) {
  double sum = 0;
  for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) sum += squares[chunk];
  sum = block_sum(sum);
  if (threadIdx.x > 0) return;
  const double divisor = limits[0], ceiling = limits[1], norm = sqrt(sum) / divisor;
  verdict[0] = norm;
  verdict[1] = divisor;
  verdict[2] = norm > ceiling ? ceiling / norm : 1;
  flag_unless_finite(norm, flag);
}
