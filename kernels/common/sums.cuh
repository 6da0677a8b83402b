// Sums across threads, always in the same order. There is no float atomic anywhere in gpudrop.
#pragma once
#include "common/pack.cuh"

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }

// Over each group of LANES neighbouring lanes. All of them get the result.
template <int LANES, class W> DEVICE W lanes_sum(W x) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

template <int LANES, class W> DEVICE W lanes_max(W x) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x = fmax(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// Over a block of whole warps. Every thread must call it, and gets the result.
template <class W> DEVICE W block_sum(W x) {
  __shared__ W of_warp[WARP];
  x = lanes_sum<WARP>(x);
  if (lane_index() == 0) of_warp[warp_index()] = x;
  __syncthreads();
  W total = of_warp[0];
  for (int warp = 1; warp < blockDim.x / WARP; ++warp) total += of_warp[warp];
  __syncthreads();  // the next call writes the same cells
  return total;
}

// For a block seen as ROWS rows of COLUMNS threads: the first row gets the sum of each column's packs.
template <int ROWS, int COLUMNS, class W, int N> DEVICE void sum_down_columns(Pack<W, N>& pack) {
  __shared__ W cells[N][ROWS * COLUMNS];
  FOR_EACH(i, N) cells[i][threadIdx.x] = pack[i];
  __syncthreads();
  if (threadIdx.x >= COLUMNS) return;
  for (int row = 1; row < ROWS; ++row) {
    FOR_EACH(i, N) pack[i] += cells[i][row * COLUMNS + threadIdx.x];
  }
}

template <class W, int N> DEVICE W add_dot(W total, const Pack<W, N>& a, const Pack<W, N>& b) {
  FOR_EACH(i, N) total = fma(a[i], b[i], total);
  return total;
}
