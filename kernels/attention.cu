// Attention for every dtype, head size and card. flash_attention.cu has the formulas and the layouts.
// A warp owns one row of one head. Outputs are overwritten, each by a single warp.
#include "common/heads.cuh"
#include "common/random.cuh"
#include "common/warp_rows.cuh"

constexpr int FEWEST_BLOCKS = 4;  // on a multiprocessor; left to itself, ptxas spills registers to fit more

// A warp that owns a query. Its task is its index in `lse`.
template <class T> struct QueryRow {
  Span seen;
  i64 in_qkv, in_out;
  const T* keys;

  DEVICE QueryRow(const T* qkv, Heads heads, Reach reach, int length) {
    const int head = warp_task() / length % heads.query;
    const int position = warp_task() % length;
    const i64 token = warp_task() / length / heads.query * length + position;
    seen = reach.of(token, position);
    in_qkv = token * heads.width() + head * heads.size;
    in_out = token * heads.out_width() + head * heads.size;
    keys = qkv + (token - position) * heads.width() + heads.key_column(head / heads.group());
  }

  static DEVICE bool writes_statistics() { return blockIdx.y == 0 && lane_index() == 0; }
};

template <class T, bool DROPS>
__global__ void __launch_bounds__(ROW_WARPS * WARP, FEWEST_BLOCKS)
attention(const T* qkv, const int* starts, const int* ends, T* out, Wide<T>* lse, i64 tasks, int length,
          int query_heads, int kv_heads, int size, int behind, int ahead, Wide<T> scale,
          const Cursor* cursor, u64 stream, u64 offset) {
  if (warp_task() >= tasks) return;
  const Heads heads{query_heads, kv_heads, size};
  const QueryRow<T> row(qkv, heads, {starts, ends, behind, ahead}, length);
  const AttentionMask<Wide<T>, DROPS> mask(cursor, stream, offset, length);
  const auto multiplier = [&](int key) { return mask.multiplier(warp_task() / length, warp_task() % length, key); };
  const Attended<T> result(qkv + row.in_qkv, row.keys, row.keys + heads.kv_width(), heads.width(),
                           row.seen.begin, row.seen.end, size, scale, multiplier);
  result.mixed.write(out + row.in_out, size, result.softmax.reciprocal());
  if (row.writes_statistics()) lse[warp_task()] = result.softmax.log_sum_exp();
}

// Writes dQ, and `delta` for the pass that follows.
template <class T, bool DROPS>
__global__ void __launch_bounds__(ROW_WARPS * WARP, FEWEST_BLOCKS)
attention_backward_queries(const T* dout, const T* qkv, const T* out, const Wide<T>* lse, const int* starts,
                           const int* ends, T* dqkv, Wide<T>* delta, i64 tasks, int length, int query_heads,
                           int kv_heads, int size, int behind, int ahead, Wide<T> scale,
                           const Cursor* cursor, u64 stream, u64 offset) {
  using W = Wide<T>;
  if (warp_task() >= tasks) return;
  const Heads heads{query_heads, kv_heads, size};
  const QueryRow<T> row(qkv, heads, {starts, ends, behind, ahead}, length);
  const i64 stride = heads.width();
  const W row_lse = lse[warp_task()], row_delta = dot(dout + row.in_out, out + row.in_out, size);
  const AttentionMask<W, DROPS> mask(cursor, stream, offset, length);
  RowSlice<W> dq;
  for (int first = row.seen.begin; first < row.seen.end; first += WARP) {
    W ds = 0;
    if (first + lane_index() < row.seen.end) {
      const T* key = row.keys + (first + lane_index()) * stride;
      const W p = exp_below<T>(dot(qkv + row.in_qkv, key, size) * scale, row_lse);
      const W multiplier = mask.multiplier(warp_task() / length, warp_task() % length, first + lane_index());
      ds = p * (dot(dout + row.in_out, key + heads.kv_width(), size) * multiplier - row_delta);
    }
    dq.add_rows(ds, row.keys + first * stride, stride, row.seen.end - first, size);
  }
  dq.write(dqkv + row.in_qkv, size, scale);
  if (row.writes_statistics()) delta[warp_task()] = row_delta;
}

// Writes dK and dV. A warp owns a key and its value, and goes through its group's query heads in order.
template <class T, bool DROPS>
__global__ void __launch_bounds__(ROW_WARPS * WARP, FEWEST_BLOCKS)
attention_backward_keys(const T* dout, const T* qkv, const Wide<T>* lse, const Wide<T>* delta, const int* starts,
                        const int* ends, T* dqkv, i64 tasks, int length, int query_heads, int kv_heads, int size,
                        int behind, int ahead, Wide<T> scale, const Cursor* cursor, u64 stream, u64 offset) {
  using W = Wide<T>;
  if (warp_task() >= tasks) return;
  const Heads heads{query_heads, kv_heads, size};
  const int position = warp_task() % length, kv_head = warp_task() / length % kv_heads;
  const i64 sequence = warp_task() / length / kv_heads, token = sequence * length;
  const i64 stride = heads.width(), out_stride = heads.out_width();
  const i64 key = (token + position) * stride + heads.key_column(kv_head), value = key + heads.kv_width();
  const auto [begin, end] = Reach{starts, ends, behind, ahead}.mirrored().of(token + position, position);
  const AttentionMask<W, DROPS> mask(cursor, stream, offset, length);
  RowSlice<W> dk, dv;
  for (int head = kv_head * heads.group(); head < (kv_head + 1) * heads.group(); ++head) {
    const T* queries = qkv + token * stride + head * size;
    const T* upstream = dout + token * out_stride + head * size;
    const i64 statistic = (sequence * query_heads + head) * length;
    for (int first = begin; first < end; first += WARP) {
      const int query = first + lane_index();
      W p = 0, ds = 0;
      if (query < end) {
        p = exp_below<T>(dot(queries + query * stride, qkv + key, size) * scale, lse[statistic + query]);
        const W multiplier = mask.multiplier(sequence * query_heads + head, query, position);
        ds = p * (dot(upstream + query * out_stride, qkv + value, size) * multiplier - delta[statistic + query]);
        p *= multiplier;
      }
      dv.add_rows(p, upstream + first * out_stride, out_stride, end - first, size);
      dk.add_rows(ds, queries + first * stride, stride, end - first, size);
    }
  }
  dk.write(dqkv + key, size, scale);
  dv.write(dqkv + value, size, W(1));
}
