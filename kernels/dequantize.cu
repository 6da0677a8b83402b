// NF4: out[i] = level[code i] * maximum[i / 64], for a matrix [rows, width]. The first code of a byte is its high half.
// A maximum is a float or, given `nested`, table[its byte] * nested[i / 16384] + offset.
// `tables` holds that table, then the levels, then the offset. The rows go from the stored order to ours.
#include "common/sums.cuh"

constexpr int NF4_BLOCK = 64, NF4_THREADS = 256, LEVELS = 16, N = 8;

// The first `turned` rows of each head are stored as two halves, which we interleave.
DEVICE int our_row(int stored, int head_size, int turned) {
  const int within = stored % head_size, half = turned / 2;
  return stored - within + (within < half ? 2 * within : within < turned ? 2 * (within - half) + 1 : within);
}

// A block takes the elements of one nested maximum: each thread decodes one maximum, and then packs of eight codes.
template <class T>
__global__ void __launch_bounds__(NF4_THREADS)
dequantize(const unsigned char* codes, const void* maxima, const float* nested, const float* tables, T* out, u32 size,
           u32 width, int head_size, int turned) {
  __shared__ float table[NF4_THREADS + LEVELS + 1], maximum[NF4_THREADS];
  for (int i = threadIdx.x; i <= NF4_THREADS + LEVELS; i += NF4_THREADS) table[i] = tables[i];
  __syncthreads();
  const float* level = table + NF4_THREADS;
  const u32 own = blockIdx.x * NF4_THREADS + threadIdx.x;
  if (own * NF4_BLOCK < size) {
    maximum[threadIdx.x] = nested ? table[static_cast<const unsigned char*>(maxima)[own]] * nested[blockIdx.x] + level[LEVELS]
                                  : static_cast<const float*>(maxima)[own];
  }
  __syncthreads();

  const auto place = [&](u32 at) { return out + our_row(at / width, head_size, turned) * width + at % width; };
  const bool whole = width % N == 0 && reinterpret_cast<u64>(codes) % 4 == 0;
  for (int within = threadIdx.x * N; within < NF4_THREADS * NF4_BLOCK; within += NF4_THREADS * N) {
    const u32 first = blockIdx.x * NF4_THREADS * NF4_BLOCK + within;
    if (first >= size) return;
    const float scale = maximum[within / NF4_BLOCK];
    if (whole) {
      const u32 bytes = *reinterpret_cast<const u32*>(codes + first / 2);
      Pack<Wide<T>, N> values;
      FOR_EACH(i, N) values[i] = level[bytes >> 4 * (i ^ 1) & 15] * scale;
      store(place(first), N, values);
    } else {
      for (u32 at = first; at < min(first + N, size); ++at) {
        *place(at) = narrow<T>(level[codes[at / 2] >> 4 * (~at & 1) & 15] * scale);
      }
    }
  }
}

constexpr int NF4_WARPS = NF4_THREADS / WARP, BLOCK_ROWS = 32, CHUNK = 128;

// out[token, first + row] (+)= x[token] . matrix[row], for a few tokens, with the matrix never in memory.
// `width` is a multiple of 64, and no array has 2^31 elements.
// A block takes 32 rows and 8 * TILES tokens. Its warps take chunks of 128 columns in turn, and their sums are added in
// order. The matrix is the tensor cores' A, and x their B. A sum may take its terms in any order, so each of a row's
// four lanes takes 32 neighbouring columns: 16 bytes of codes, under one maximum.
template <class T, int TILES>
__global__ void __launch_bounds__(NF4_THREADS, 2)
nf4_matmul(const T* x, const unsigned char* codes, const void* maxima, const float* nested, const float* tables, T* out,
           int tokens, int rows, int width, int stride, int first, int head_size, int turned, bool add) {
  __shared__ float level[LEVELS];
  if (threadIdx.x < LEVELS) level[threadIdx.x] = tables[NF4_THREADS + threadIdx.x];
  __syncthreads();
  const int row = blockIdx.x * BLOCK_ROWS + lane_index() / 4, token = blockIdx.y * 8 * TILES + lane_index() / 4;
  Pack<float, 8 * TILES> sums = {};  // [half of the rows, tile, cell]
  for (int chunk = warp_index() * CHUNK; chunk < width; chunk += NF4_WARPS * CHUNK) {
    const int column = chunk + lane_index() % 4 * 32;
    uint4 words[4] = {};  // of rows that are eight apart
    float scales[4] = {};
    FOR_EACH(r, 4) {
      if (column >= width || row + 8 * r >= rows) continue;
      const u32 at = (row + 8 * r) * width + column, own = at / NF4_BLOCK;
      words[r] = *reinterpret_cast<const uint4*>(codes + at / 2);
      scales[r] = nested ? tables[static_cast<const unsigned char*>(maxima)[own]] * nested[own / NF4_THREADS] +
                               tables[NF4_THREADS + LEVELS]
                         : static_cast<const float*>(maxima)[own];
    }
    FOR_EACH(w, 4) {  // eight columns
      const auto pair = [&](int r, int byte) {
        const u32 bits = (w == 0 ? words[r].x : w == 1 ? words[r].y : w == 2 ? words[r].z : words[r].w) >> 8 * byte;
        return ptx::round_pair<T>(level[bits >> 4 & 15] * scales[r], level[bits & 15] * scales[r]);
      };
      uint4 inputs[TILES] = {};
      FOR_EACH(tile, TILES) {
        if (column >= width || token + 8 * tile >= tokens) continue;
        inputs[tile] = *reinterpret_cast<const uint4*>(x + (token + 8 * tile) * width + column + 8 * w);
      }
      FOR_EACH(half, 2) FOR_EACH(step, 2) {
        const int r = 2 * half, byte = 2 * step;
        const u32 a[4] = {pair(r, byte), pair(r + 1, byte), pair(r, byte + 1), pair(r + 1, byte + 1)};
        FOR_EACH(tile, TILES) {
          float* c = sums.values + (half * TILES + tile) * 4;
          const uint4 b = inputs[tile];
          ptx::mma<T>(c[0], c[1], c[2], c[3], a, step ? b.z : b.x, step ? b.w : b.y);
        }
      }
    }
  }
  sum_down_columns<NF4_WARPS, WARP>(sums);
  if (warp_index() > 0) return;
  FOR_EACH(half, 2) FOR_EACH(tile, TILES) FOR_EACH(cell, 4) {
    const int its_row = row + 16 * half + cell / 2 * 8;
    const int its_token = (blockIdx.y * TILES + tile) * 8 + lane_index() % 4 * 2 + cell % 2;
    if (its_row >= rows || its_token >= tokens) continue;
    T* place = out + its_token * stride + first + our_row(its_row, head_size, turned);
    *place = narrow<T>(sums[(half * TILES + tile) * 4 + cell] + (add ? widen(*place) : 0));
  }
}
