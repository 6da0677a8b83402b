// The first products of a layer's adapters, on tensor cores, for 16-bit T. Each adapter drops x by its own mask:
//
//   low = a (x * mask)^T        da = dlow (x * mask)        dx = the sum over the adapters of mask * (dlow^T a)
//
// `x` and `dx` are [tokens, width], `a` is [adapters * rank, width], and `low` and `dlow` are [adapters * rank, tokens].
// Each mask is [tokens, width], `stride` words after the last. The rows of `x`, `dx` and `a` must be 16-byte aligned.
// A warp serves one adapter, whose rank is at most RANK, and a block has warps for every adapter, which read the same
// part of x together. A word of a mask is made once in the forward and once in the backward, and no dropped x is stored.
// Both cut their long sum into parts along y, which `add_parts` then adds in order.
#include "common/random.cuh"
#include "common/tiles.cuh"

constexpr int MOST_ADAPTERS = 3;
constexpr int CHUNK = 8;  // the values in 16 bytes

// A mask, as seen from one of its elements. A step from there costs an addition, where `word` takes a product.
struct MaskFrom {
  u64 state, threshold;
  float scale;

  DEVICE MaskFrom(const Cursor* cursor, u64 key, u64 first)
      : state(key + GAMMA * (cursor->position + first + 1)), threshold(cursor->threshold), scale(cursor->float_scale) {}

  DEVICE void advance(u64 elements) { state = ptx::kept(state + GAMMA * elements); }
  DEVICE float operator[](u64 element) const { return mix(state + GAMMA * element) >= threshold ? scale : 0; }
};

template <class T> DEVICE uint4 chunk_or_zeros(const T* source, bool exists) {
  return exists ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
}

template <class T> DEVICE Pack<float, CHUNK> values_of(uint4 chunk) {
  Pack<float, CHUNK> values;
  unpack<T>(chunk, values.values);
  return values;
}

template <class T> DEVICE void add_product(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
  ptx::mma<T>(sums[0], sums[1], sums[2], sums[3], {a.x, a.y, a.z, a.w}, b0, b1);
}

// A block has OWN_ROWS tokens, and `each` of the columns. A warp has 16 of the tokens, and takes 32 columns a turn: a
// thread has a chunk of two rows of x, and the same chunk of every eighth row of a. `parts` is [parts, *low's shape].
template <class T, int RANK>
__global__ void __launch_bounds__(MOST_ADAPTERS * TILE_THREADS)
dropped_matmul(const T* x, const T* a, float* parts, double* flag, int tokens, int width, int rank, int each,
               const Cursor* cursor, u64 key, u64 offset, u64 stride) {
  const int adapters = blockDim.x / TILE_THREADS, adapter = threadIdx.x / TILE_THREADS;
  const int upper = blockIdx.x * OWN_ROWS + own_row(0) % OWN_ROWS;
  const int begin = blockIdx.y * each, end = min(begin + each, width), own = row_part() * CHUNK;

  // Tokens past the end repeat the last, and their sums are not stored.
  i64 x_rows[2];
  FOR_EACH(half, 2) x_rows[half] = i64(min(upper + 8 * half, tokens - 1)) * width + own;
  const int a_row = lane_index() / ROW_LANES;
  a += i64(adapter * rank + a_row) * width + own;
  const u64 first = offset + adapter * stride + begin;
  MaskFrom masks[2] = {{cursor, key, first + x_rows[0]}, {cursor, key, first + x_rows[1]}};

  float sums[RANK / 8][4] = {}, poison[4] = {};  // a product with zeros is NaN if any value is not finite
#pragma unroll 1
  for (int column = begin; column < end; column += ROW_LANES * CHUNK) {
    const bool inside = column + own < end;
    uint4 rows[2], weights[RANK / 8];
    FOR_EACH(half, 2) rows[half] = chunk_or_zeros(x + x_rows[half] + column, inside);
    FOR_EACH(n, RANK / 8) weights[n] = chunk_or_zeros(a + i64(8 * n) * width + column, inside && a_row + 8 * n < rank);
    FOR_EACH(half, 2) {
      auto values = values_of<T>(rows[half]);
      FOR_EACH(i, CHUNK) values[i] *= masks[half][i];
      rows[half] = repack<T>(values.values);
      masks[half].advance(ROW_LANES * CHUNK);
    }
    const uint4 even = {rows[0].x, rows[1].x, rows[0].y, rows[1].y}, odd = {rows[0].z, rows[1].z, rows[0].w, rows[1].w};
    FOR_EACH(n, RANK / 8) add_product<T>(sums[n], even, weights[n].x, weights[n].y);
    add_product<T>(poison, even, 0, 0);
    FOR_EACH(n, RANK / 8) add_product<T>(sums[n], odd, weights[n].z, weights[n].w);
    add_product<T>(poison, odd, 0, 0);
  }

  flag_unless_finite(poison[0] + poison[2], flag);
  float* part = parts + i64((blockIdx.y * adapters + adapter) * rank) * tokens;
  FOR_EACH(n, RANK / 8) FOR_EACH(i, 4) {
    const int row = 8 * n + 2 * row_part() + i % 2, token = upper + i / 2 * 8;
    if (row < rank && token < tokens) part[i64(row) * tokens + token] = sums[n][i];
  }
}

// The backward works on tiles of 16 rows by STRIP columns, of which a thread has the same chunk of four rows. It makes
// both of its products transposed, with the columns along `mma`'s rows: product j has columns 2j and 2j + 1 of every
// chunk. The cells of dx that a thread is left with are then the cells of x that it brings, so one word serves both.
constexpr int STRIP = 64;

DEVICE int tile_row(int i) { return i / 2 * 8 + 2 * row_part() + i % 2; }

// The tile's transpose, as the left side of product `j`.
template <class T> DEVICE uint4 transposed(const Pack<float, CHUNK> (&rows)[4], int j) {
  u32 words[4];
  FOR_EACH(i, 4) words[i] = ptx::round_pair<T>(rows[i / 2 * 2][2 * j + i % 2], rows[i / 2 * 2 + 1][2 * j + i % 2]);
  return {words[0], words[1], words[2], words[3]};
}

// A warp's shared memory. Lanes lie side by side, so no access has a bank conflict.
template <int RANK> struct WarpCells {
  uint4 a[RANK / 16][4][WARP];  // transposed, and each lane's own
  uint4 dlow[RANK / 16][WARP];  // four matrices of 8 ranks by 8 tokens: the upper and lower ranks of each 8 tokens
  uint4 dx[4][WARP];            // this adapter's term
};

// A block has a strip of the columns and `each` of the tokens, 16 a turn, with a warp for each adapter.
// `parts` is [parts, *a's shape]. It is null, with `x`, if da is not wanted, and so may `dx` be.
template <class T, int RANK>
__global__ void __launch_bounds__(MOST_ADAPTERS * WARP, RANK == 16 ? 4 : 2)
dropped_matmul_backward(const T* dlow, const T* x, const T* a, float* parts, T* dx, int tokens, int width, int rank,
                        int each, const Cursor* cursor, u64 key, u64 offset, u64 stride) {
  const int adapters = blockDim.x / WARP, adapter = warp_index(), lane = lane_index();
  const int column = blockIdx.x * STRIP + lane / ROW_LANES * CHUNK;
  const int begin = blockIdx.y * each, end = min(begin + each, tokens);
  const bool inside = column < width;
  WarpCells<RANK>* cells = shared_at<WarpCells<RANK>>(0);
  WarpCells<RANK>& own = cells[adapter];

  FOR_EACH(k, RANK / 16) {
    Pack<float, CHUNK> rows[4];
    FOR_EACH(i, 4) {
      const int row = 16 * k + tile_row(i);
      rows[i] = values_of<T>(chunk_or_zeros(a + i64(adapter * rank + row) * width + column, inside && row < rank));
    }
    FOR_EACH(j, 4) own.a[k][j][lane] = transposed<T>(rows, j);
  }

  MaskFrom mask(cursor, key, offset + adapter * stride + u64(begin + tile_row(0)) * width + column);
  float da[RANK / 8][4][4] = {};
#pragma unroll 1
  for (int first = begin; first < end; first += 16) {
    uint4 chunks[4];
    FOR_EACH(i, 4) {
      const int token = first + tile_row(i);
      chunks[i] = chunk_or_zeros(x + i64(token) * width + column, x && inside && token < end);
    }
    FOR_EACH(k, RANK / 16) {
      const int row = 16 * k + lane % 16, token = first + lane / 16 * CHUNK;
      Pack<float, CHUNK> values = {};
      if (row < rank) values = load<CHUNK>(dlow + i64(adapter * rank + row) * tokens + token, end - token);
      own.dlow[k][lane] = repack<T>(values.values);
    }
    __syncthreads();  // and the last turn's terms of dx have been read

    float terms[2][4][4] = {};
#pragma unroll 1
    for (int k = 0; k < RANK / 16; ++k) {
      u32 by_token[4];
      ptx::load_transposed(by_token, &own.dlow[k][lane]);
      FOR_EACH(j, 4) {
        const uint4 weights = own.a[k][j][lane];
        FOR_EACH(half, 2) add_product<T>(terms[half][j], weights, by_token[2 * half], by_token[2 * half + 1]);
      }
    }

    Pack<float, CHUNK> dropped[4];
    FOR_EACH(i, 4) {
      MaskFrom of_row = mask;
      of_row.advance(u64(tile_row(i) - tile_row(0)) * width);
      Pack<float, CHUNK> term;
      dropped[i] = values_of<T>(chunks[i]);
      FOR_EACH(c, CHUNK) {
        const float multiplier = of_row[c];
        dropped[i][c] *= multiplier;
        term[c] = terms[i / 2][c / 2][c % 2 * 2 + i % 2] * multiplier;
      }
      own.dx[i][lane] = repack<T>(term.values);
    }
    mask.advance(u64(16) * width);

    FOR_EACH(n, RANK / 8) {
      const u32* by_rank = reinterpret_cast<const u32*>(own.dlow[n / 2]) + n % 2 * WARP + lane;
      FOR_EACH(j, 4) add_product<T>(da[n][j], transposed<T>(dropped, j), by_rank[0], by_rank[2 * WARP]);
    }
    __syncthreads();

    // The warps share out the four rows.
#pragma unroll 1
    for (int i = adapter; i < 4; i += adapters) {
      const int token = first + tile_row(i);
      if (!dx || !inside || token >= end) continue;
      uint4 total = cells[0].dx[i][lane];
#pragma unroll 1
      for (int other = 1; other < adapters; ++other) {
        auto sum = values_of<T>(total);
        const auto term = values_of<T>(cells[other].dx[i][lane]);
        FOR_EACH(c, CHUNK) sum[c] += term[c];
        total = repack<T>(sum.values);
      }
      ptx::store_whole(reinterpret_cast<uint4*>(dx + i64(token) * width + column), total);
    }
  }

  // A thread's eight sums of a row are a whole sector. It swaps half of them with its neighbour, who has another row,
  // so that the two store one sector at a time.
  if (!parts) return;
  const int side = lane % 2;
  FOR_EACH(n, RANK / 8) FOR_EACH(i, 2) {
    Pack<float, 4> halves[2];
    FOR_EACH(c, 4) {
      const float left = da[n][c / 2][c % 2 * 2 + i], right = da[n][2 + c / 2][c % 2 * 2 + i];
      const float theirs = __shfl_xor_sync(ALL_LANES, side ? left : right, 1);
      halves[0][c] = side ? theirs : left;
      halves[1][c] = side ? right : theirs;
    }
    FOR_EACH(owner, 2) {
      const int row = 8 * n + tile_row(i) + 2 * (owner - side);
      if (!inside || row >= rank) continue;
      float* target = parts + i64((blockIdx.y * adapters + adapter) * rank + row) * width + column;
      ptx::store_whole(reinterpret_cast<uint4*>(target) + side, repack<float>(halves[owner].values));
    }
  }
}

// `out` is the sum of `count` parts of its own size or, with `add`, is added to.
template <class T> __global__ void add_parts(const float* parts, T* out, i64 size, int count, bool add) {
  constexpr int N = PACK<float>;
  const i64 at = flat_pack<N>();
  if (at >= size) return;
  Pack<float, N> sum = {};
  for (int part = 0; part < count; ++part) add_row(sum, parts + part * size + at, size - at);
  if (add) add_row(sum, out + at, size - at);
  store(out + at, size - at, sum);
}
