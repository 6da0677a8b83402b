// The passes around cuBLAS's int8 product with a frozen matrix, which is stored rotated, as codes C with a scale s a row:
//
//   forward   y  = ((round(x B) C^T) * s) B * step        backward   dx = (round((dy B) * s) C) B * step
//
// B is block-diagonal, of Hadamard's 64 x 64 blocks of +-1. `round` takes each row to +-127, and `step` undoes that and
// the 64 of B B. Rows of codes and sums are `padded` to whole blocks. Every sum of B is taken in the order of NumPy's.
// The launcher keeps each array below 2^31 elements.
#include "common/sums.cuh"

constexpr int BLOCK = 64, MOST_CODE = 127;

// v = v B, for a block that lies across BLOCK / N neighbouring lanes. The whole warp must call it.
template <class W, int N> DEVICE void rotate(Pack<W, N>& v) {
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2) {
    FOR_EACH(i, N) {
      if (i & distance) continue;
      const W a = v[i], b = v[i + distance];
      v[i] = a + b, v[i + distance] = a - b;
    }
  }
#pragma unroll
  for (int distance = 1; distance < BLOCK / N; distance *= 2) {
    const W sign = lane_index() & distance ? -1 : 1;
    FOR_EACH(i, N) v[i] = fma(sign, v[i], __shfl_xor_sync(ALL_LANES, v[i], distance));
  }
}

template <class W, int N> DEVICE void scale(Pack<W, N>& v, const float* factors, int left) {
  const auto each = load<N>(factors, left);
  FOR_EACH(i, N) v[i] *= each[i];
}

// codes = round((x B) * factors), where null `factors` are 1. A block takes a row, and a thread a pack of 8 in each turn.
// The first KEPT turns stay in registers while the row's peak is found; those of a longer row are made twice.
// A row that is not finite gets codes of 0 and an infinite step, so all its results are NaN.
constexpr int ROUND_THREADS = 768, KEPT = 4;

template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(ROUND_THREADS)
int8_round(const T* x, const float* factors, unsigned char* codes, W* steps, int width, int padded) {
  constexpr int N = 8;
  __shared__ W of_warp[WARP];
  x += blockIdx.x * width, codes += blockIdx.x * padded;
  const int span = blockDim.x * N, own = threadIdx.x * N;
  const auto rotated = [&](Pack<W, N> v, int column) {
    rotate(v);
    if (factors) scale(v, factors + column, padded - column);
    return v;
  };
  const auto fetched = [&](int column) { return load<N>(x + column, width - column); };

  W peak = W(1e-30);
  const auto note = [&](const Pack<W, N>& v) {
    FOR_EACH(i, N) peak = fmax(peak, v[i] == v[i] ? fabs(v[i]) : W(__uint_as_float(0x7f800000)));
  };
  for (int start = KEPT * span; start < padded; start += span) note(rotated(fetched(start + own), start + own));
  Pack<W, N> kept[KEPT];
  FOR_EACH(turn, KEPT) kept[turn] = fetched(turn * span + own);
  FOR_EACH(turn, KEPT) note(kept[turn] = rotated(kept[turn], turn * span + own));
  peak = lanes_max<WARP>(peak);
  if (lane_index() == 0) of_warp[warp_index()] = peak;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / WARP; ++warp) peak = fmax(peak, of_warp[warp]);

  if (threadIdx.x == 0) steps[blockIdx.x] = peak / (MOST_CODE * BLOCK);
  const W inverse = MOST_CODE / peak;
  const auto put = [&](const Pack<W, N>& v, int column) {
    u32 word[2] = {};
    FOR_EACH(i, N) word[i / 4] |= u32(int(rint(v[i] * inverse)) & 255) << i % 4 * 8;
    const int left = padded - column;
    if (left > 0) ptx::store_whole(reinterpret_cast<uint2*>(codes + column), make_uint2(word[0], word[1]));
  };
  FOR_EACH(turn, KEPT) put(kept[turn], turn * span + own);
  for (int start = KEPT * span; start < padded; start += span) put(rotated(fetched(start + own), start + own), start + own);
}

// out = (sums * factors) B * steps + low^T thin, plus what `out` held if `add`. The last term is the adapters': `low` is
// [ranks, rows] with rows `low_step` apart, and `thin` is [ranks, width] with the steps that are given.
// A block takes TOKENS rows of one block of columns, and a thread 4 columns of 8 rows. The adapters' factors pass
// through shared memory, RANKS at a time.
constexpr int FINISH_THREADS = 256, TOKENS = 128, RANKS = 16;

template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(FINISH_THREADS)
int8_finish(const int* sums, const float* factors, const W* steps, const T* low, const T* thin, T* out, int rows, int width,
            int ranks, int low_step, int rank_step, int column_step, bool add) {
  constexpr int N = 4, ACROSS = BLOCK / N, DOWN = TOKENS * ACROSS / FINISH_THREADS;
  __shared__ __align__(16) W of_token[RANKS][TOKENS], of_column[RANKS][BLOCK];
  const int top = blockIdx.y * TOKENS, side = blockIdx.x * BLOCK, padded = gridDim.x * BLOCK;
  const int down = threadIdx.x / ACROSS * DOWN, across = threadIdx.x % ACROSS * N, column = side + across;

  Pack<W, N> v[DOWN];
  FOR_EACH(j, DOWN) {
    int4 whole = {};
    if (top + down + j < rows) whole = *reinterpret_cast<const int4*>(sums + (top + down + j) * padded + column);
    v[j] = {W(whole.x), W(whole.y), W(whole.z), W(whole.w)};
  }
  Pack<float, N> each = {1, 1, 1, 1};
  if (factors) each = load<N>(factors + column, N);
  FOR_EACH(j, DOWN) {
    FOR_EACH(i, N) v[j][i] *= each[i];
    rotate(v[j]);
    const W step = top + down + j < rows ? steps[top + down + j] : 0;
    FOR_EACH(i, N) v[j][i] *= step;
  }

  for (int first = 0; first < ranks; first += RANKS) {
    const int left = ranks - first;
    FOR_EACH(turn, RANKS * TOKENS / FINISH_THREADS) {
      const int at = turn * FINISH_THREADS + threadIdx.x, r = at / TOKENS, t = at % TOKENS;
      of_token[r][t] = r < left && top + t < rows ? widen(low[(first + r) * low_step + top + t]) : 0;
    }
    FOR_EACH(turn, RANKS * BLOCK / FINISH_THREADS) {
      const int at = turn * FINISH_THREADS + threadIdx.x, r = at / BLOCK, c = at % BLOCK, room = width - side - c;
      of_column[r][c] = r < left && room > 0 ? widen(thin[(first + r) * rank_step + (side + c) * column_step]) : 0;
    }
    __syncthreads();
    FOR_EACH(r, RANKS) {
      FOR_EACH(j, DOWN) FOR_EACH(i, N) v[j][i] = fma(of_token[r][down + j], of_column[r][across + i], v[j][i]);
    }
    __syncthreads();
  }

  FOR_EACH(j, DOWN) {
    if (top + down + j >= rows) return;
    T* target = out + (top + down + j) * width + column;
    if (add) add_row(v[j], target, width - column);
    store(target, width - column, v[j]);
  }
}

// out [columns, rows] = codes [rows, columns] transposed, since cuBLAS is fast only along both operands' rows.
// A block turns one square of BLOCK in shared memory, and a thread moves 16 codes in and 16 out.
__global__ void int8_transpose(const unsigned char* codes, unsigned char* out, int rows, int columns) {
  __shared__ u32 tile[BLOCK][BLOCK / 4 + 1];  // the extra word spreads a column over the banks
  const int top = blockIdx.y * BLOCK, side = blockIdx.x * BLOCK, line = threadIdx.x / 4, first = threadIdx.x % 4 * 16;
  const uint4 in = *reinterpret_cast<const uint4*>(codes + (top + line) * columns + side + first);
  u32 word[4] = {in.x, in.y, in.z, in.w};
  FOR_EACH(i, 4) tile[line][first / 4 + i] = word[i], word[i] = 0;
  __syncthreads();
  FOR_EACH(i, 16) word[i / 4] |= (tile[first + i][line / 4] >> line % 4 * 8 & 255) << i % 4 * 8;
  ptx::store_whole(reinterpret_cast<uint4*>(out + (side + line) * rows + top + first), {word[0], word[1], word[2], word[3]});
}
