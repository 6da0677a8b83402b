// out[n] = table[ids[n]], overwritten, and dtable[ids[n]] += dout[n], accumulated. Rows have `width` elements.
// With dropout, `out` is written and `dout` is read through its mask.
#include "common/random.cuh"
#include "common/sums.cuh"

// A thread has one pack. The table has 16 bits only if it is frozen.
template <class T, class W = Wide<T>>
__global__ void embedding(const T* table, const int* ids, W* out, double* flag, int width, const Cursor* cursor, u64 key,
                          u64 offset) {
  constexpr int N = PACK<W>;
  const RowPack<N> at(width);
  if (at.left <= 0) return;
  auto values = load<N>(table + i64(ids[at.row]) * width + at.column, at.left);
  Mask<W>{cursor, key, offset}.template apply<W>(values, at.row * width + at.column, flag);
  store(out + at.row * width + at.column, at.left, values);
}

constexpr int BUCKET_WARPS = 4, BUCKET_PACKS = 4;

// The host has sorted the tokens by id. Block x is a place in that order, and works only if a bucket of equal
// ids begins there; block y is BUCKET_PACKS times a warp's width of packs. The warps take the bucket's tokens in
// turn, and their sums are added in order, so one id has one writer and its bits never depend on timing.
template <class W>
__global__ void __launch_bounds__(BUCKET_WARPS * WARP)
embedding_backward(const W* dout, const int* ids, const int* order, const int* bucket_ends, W* dtable, int width,
                   const Cursor* cursor, u64 key, u64 offset) {
  constexpr int N = PACK<W>;
  const int end = bucket_ends[blockIdx.x];
  if (end == 0) return;
  const auto column = [](int pack) -> int { return ((blockIdx.y * BUCKET_PACKS + pack) * WARP + lane_index()) * N; };
  Pack<W, BUCKET_PACKS * N> sum = {};
  const auto add = [&](const W* rows, i64 row, Mask<W> mask) {
    FOR_EACH(pack, BUCKET_PACKS) {
      const i64 at = row * width + column(pack);
      auto values = load<N>(rows + at, width - column(pack));
      mask.template apply<W>(values, at, nullptr);
      FOR_EACH(i, N) sum[pack * N + i] += values[i];
    }
  };
  for (int place = blockIdx.x + warp_index(); place < end; place += BUCKET_WARPS) {
    add(dout, order[place], {cursor, key, offset});
  }
  sum_down_columns<BUCKET_WARPS, WARP>(sum);
  if (warp_index() > 0) return;
  W* target = dtable + i64(ids[order[blockIdx.x]]) * width;
  add(target, 0, {});
  FOR_EACH(pack, BUCKET_PACKS) {
    Pack<W, N> values;
    FOR_EACH(i, N) values[i] = sum[pack * N + i];
    store(target + column(pack), width - column(pack), values);
  }
}
