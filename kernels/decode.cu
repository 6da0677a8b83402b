// Attention of new tokens over their own keys in `qkv` and the earlier ones in a cache
// [batch, places, 2 * heads.kv_width()]. Position p lies at place p % places, as its keys and then its values.
// One new token is too little work for a card, so its keys are split into parts. A warp attends over one part
// and leaves its softmax state and mixed values; a second launch merges the parts in order into `out`.
#include "common/heads.cuh"
#include "common/warp_rows.cuh"

// Copies the last `width` columns of each token's row to its place, unless a later token has it. A thread has one pack.
template <class T>
__global__ void cache_store(const T* qkv, const int* positions, T* cache, int length, int places, int width,
                            int stride) {
  constexpr int N = PACK<T>;
  const RowPack<N> at(width);
  if (at.left <= 0) return;
  if (length - at.row % length > places) return;
  const i64 slot = at.row / length * places + positions[at.row] % places;
  const auto values = load<N>(qkv + at.row * stride + (stride - width) + at.column, at.left);
  store(cache + slot * width + at.column, at.left, values);
}

// Tasks run over [token, head, part]. `states` holds a maximum and a sum for each, and `mixed` a row of `size`.
// A token sees its own key and at most `behind` earlier ones. A turn takes up to 32 keys that lie in a row.
template <class T>
__global__ void __launch_bounds__(ROW_WARPS * WARP)
decode_parts(const T* qkv, const int* positions, const T* cache, Wide<T>* states, Wide<T>* mixed, i64 tasks,
             int parts, int length, int places, int query_heads, int kv_heads, int size, int behind, Wide<T> scale) {
  using W = Wide<T>;
  if (warp_task() >= tasks) return;
  const Heads heads{query_heads, kv_heads, size};
  const int part = warp_task() % parts, head = warp_task() / parts % query_heads;
  const i64 token = warp_task() / parts / query_heads;
  const int position = positions[token], first_new = position - token % length, oldest = max(position - behind, 0);
  const int each = (position - oldest + parts * WARP) / (parts * WARP) * WARP;
  const int end = min(oldest + (part + 1) * each, position + 1);
  const T* query = qkv + token * heads.width() + head * size;
  OnlineSoftmax<T, WARP> softmax;
  RowSlice<W> sum;
  for (int key = oldest + part * each, count; key < end; key += count) {
    int stride = heads.width();
    const T* keys = qkv + (token - position + key) * stride + heads.out_width();
    count = min(end - key, WARP);
    if (key < first_new) {
      stride = 2 * heads.kv_width();
      keys = cache + (token / length * places + key % places) * stride;
      count = min(count, min(first_new - key, places - key % places));
    }
    keys += head / heads.group() * size;
    W score[1] = {lane_index() < count ? dot(query, keys + lane_index() * stride, size) * scale : masked<W>()};
    sum.scale(softmax.step(score));
    sum.add_rows(score[0], keys + heads.kv_width(), stride, count, size);
  }
  sum.write(mixed + warp_task() * size, size, W(1));
  if (blockIdx.y == 0 && lane_index() == 0) {
    states[2 * warp_task()] = softmax.maximum;
    states[2 * warp_task() + 1] = softmax.total;
  }
}

// Tasks run over [token, head].
template <class T>
__global__ void __launch_bounds__(ROW_WARPS * WARP)
decode_merge(const Wide<T>* states, const Wide<T>* mixed, T* out, i64 tasks, int parts, int size) {
  if (warp_task() >= tasks) return;
  OnlineSoftmax<T, WARP> softmax;
  RowSlice<Wide<T>> total;
  for (i64 part = warp_task() * parts; part < (warp_task() + 1) * parts; ++part) {
    const auto factors = softmax.merge(states[2 * part], states[2 * part + 1]);
    total.scale(factors.ours);
    total.add(factors.theirs, mixed + part * size, size);
  }
  total.write(out + warp_task() * size, size, softmax.reciprocal());
}
