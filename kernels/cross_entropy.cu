// loss = log-sum-exp(logits) - logits[target]      dlogits = (softmax(logits) - onehot) * upstream / count
//
// `logits` is [rows, width], of which the first `vocab` columns are real. Given `upstream`, the gradient
// overwrites them, with zeros in the padding. A block takes one row: each thread keeps an online softmax of its
// own packs, and the states merge in order, across the lanes and then across the warps through shared memory.
#include "common/softmax.cuh"

constexpr int IGNORE = -100;
constexpr int LOSS_THREADS = 512;

template <class T> DEVICE OnlineSoftmax<T, 1> merge_block(OnlineSoftmax<T, 1> part) {
  __shared__ Wide<T> maxima[WARP], totals[WARP];
  for (int distance = 1; distance < WARP; distance *= 2) {  // only lane 0 ends with the whole warp's
    part.merge(__shfl_down_sync(ALL_LANES, part.maximum, distance), __shfl_down_sync(ALL_LANES, part.total, distance));
  }
  if (lane_index() == 0) {
    maxima[warp_index()] = part.maximum;
    totals[warp_index()] = part.total;
  }
  __syncthreads();
  OnlineSoftmax<T, 1> whole;
  for (int warp = 0; warp < blockDim.x / WARP; ++warp) whole.merge(maxima[warp], totals[warp]);
  return whole;
}

template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(LOSS_THREADS)
cross_entropy(T* logits, const int* targets, const int* count, const W* upstream, W* losses, int vocab, int width) {
  constexpr int N = PACK<T>;
  T* row = logits + i64(blockIdx.x) * width;
  const int target = targets[blockIdx.x], own = threadIdx.x * N, stride = blockDim.x * N;
  const auto scores_at = [&](int column) {
    auto scores = load<N>(row + column, vocab - column);
    FOR_EACH(i, N) if (column + i >= vocab) scores[i] = masked<W>();
    return scores;
  };

  OnlineSoftmax<T, 1> softmax;
  W loss = 0;
  if (target != IGNORE) {
    const W chosen = widen(row[target]);  // before the barrier, after which the row is overwritten
    for (int column = own; column < vocab; column += stride) {
      auto scores = scores_at(column);
      softmax.step(scores.values);
    }
    softmax = merge_block(softmax);
    loss = softmax.log_sum_exp() - chosen;
  }
  if (threadIdx.x == 0) losses[blockIdx.x] = loss;
  if (!upstream) return;

  const W weight = *upstream / max(*count, 1), factor = softmax.reciprocal() * weight;
  for (int column = own; column < width; column += stride) {
    Pack<W, N> grad = {};
    if (target != IGNORE) {
      grad = scores_at(column);
      FOR_EACH(i, N) grad[i] = exp_below<T>(grad[i], softmax.maximum) * factor - (column + i == target ? weight : 0);
    }
    store(row + column, width - column, grad);
  }
}

// One block.
template <class W>
__global__ void __launch_bounds__(LOSS_THREADS) mean_loss(const W* losses, const int* count, W* out, i64 rows) {
  W sum = 0;
  for (i64 row = threadIdx.x; row < rows; row += blockDim.x) sum += losses[row];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *out = sum / max(*count, 1);
}
