// out [columns, rows] = x [rows, columns] transposed; overwritten. A block turns one square tile in shared
// memory, so that both its reads and its writes run along rows. Training never needs it.
#include "common/sums.cuh"

template <class T> __global__ void transpose(const T* x, T* out, int rows, int columns) {
  __shared__ T tile[WARP][WARP + 1];  // the extra column spreads a column over the banks
  const int across = (columns + WARP - 1) / WARP, warps = blockDim.x / WARP;
  const int top = blockIdx.x / across * WARP, side = blockIdx.x % across * WARP, lane = lane_index();
  for (int i = warp_index(); i < WARP; i += warps) {
    if (top + i < rows && side + lane < columns) tile[i][lane] = x[i64(top + i) * columns + side + lane];
  }
  __syncthreads();
  for (int i = warp_index(); i < WARP; i += warps) {
    if (side + i < columns && top + lane < rows) out[i64(side + i) * rows + top + lane] = tile[lane][i];
  }
}
