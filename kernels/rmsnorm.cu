// Dropout, residual add and RMS norm in one pass, with the bits of the three separate ops and no stored mask.
//
//   total = x + dropout(branch)      rstd = 1 / sqrt(mean(total^2) + eps)      n = total * rstd      y = n * gain
//   dx = (dy * gain - n * mean(dy * gain * n)) * rstd + dtotal      dbranch = dropout(dx)      dgain = sum(dy * n)
//
// Matrices are [rows, width]; `branch`, `y` and their gradients are T, the rest wide. All outputs are overwritten.
// A block works on a row at a time, and a thread keeps its pack of the row in registers across the row's sum.
// Only in rows wider than the block does a thread have further packs, which it reads a second time.
#include "common/random.cuh"
#include "common/sums.cuh"

constexpr int NORM_THREADS = 512;

// With no `branch`, `x` itself is normalised and `total` is not written.
template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(NORM_THREADS)
rmsnorm(const W* x, const T* branch, const W* gain, W* total, T* y, W* rstd, double* flag, int width, W eps,
        const u64* cursor, u64 key, u64 offset, u64 threshold, W scale) {
  constexpr int N = PACK<W>;
  const Mask<W> mask{cursor, key, offset, threshold, scale};
  const i64 row = i64(blockIdx.x) * width;
  const int own = threadIdx.x * N, stride = blockDim.x * N;

  Pack<W, N> kept = {};
  W squares = 0;
  for (int column = own; column < width; column += stride) {
    const int left = width - column;
    auto sum = load<N>(x + row + column, left);
    if (branch) {
      auto added = load<N>(branch + row + column, left);
      mask.template apply<T>(added, row + column, flag);
      FOR_EACH(i, N) sum[i] += added[i];
      store(total + row + column, left, sum);
    }
    squares = add_dot(squares, sum, sum);
    if (column == own) kept = sum;
  }
  const W inverse = 1 / sqrt(block_sum(squares) / width + eps);
  if (threadIdx.x == 0) rstd[blockIdx.x] = inverse;

  for (int column = own; column < width; column += stride) {
    const int left = width - column;
    if (column != own) kept = load<N>((branch ? total : x) + row + column, left);
    const auto gains = load<N>(gain + column, left);
    FOR_EACH(i, N) kept[i] = kept[i] * inverse * gains[i];
    store(y + row + column, left, kept);
  }
}

// A block takes `each` consecutive rows, and leaves their dgain in its row of `partial_dgain` for an ordered sum.
template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(NORM_THREADS)
rmsnorm_backward(const T* dy, const W* dtotal, const W* total, const W* gain, const W* rstd, W* dx, T* dbranch,
                 W* partial_dgain, i64 rows, int each, int width, const u64* cursor, u64 key, u64 offset,
                 u64 threshold, W scale) {
  constexpr int N = PACK<W>;
  const Mask<W> mask{cursor, key, offset, threshold, scale};
  const i64 first = i64(blockIdx.x) * each, end = min(first + each, rows);
  const int own = threadIdx.x * N, stride = blockDim.x * N;
  W* dgain = partial_dgain + i64(blockIdx.x) * width;

  struct Terms { Pack<W, N> upstream, normed, scaled; };
  const auto own_gains = load<N>(gain + own, width - own);
  const auto terms_at = [&](i64 at, int column, W inverse) {
    const int left = width - column;
    Terms terms{load<N>(dy + at, left), load<N>(total + at, left), own_gains};
    if (column != own) terms.scaled = load<N>(gain + column, left);
    FOR_EACH(i, N) {
      terms.normed[i] *= inverse;
      terms.scaled[i] *= terms.upstream[i];
    }
    return terms;
  };

  Pack<W, N> own_dgain = {};
  for (i64 row = first; row < end; ++row) {
    const W inverse = rstd[row];
    Terms terms = terms_at(row * width + own, own, inverse);
    W along = add_dot(W(0), terms.scaled, terms.normed);
    for (int column = own + stride; column < width; column += stride) {
      const Terms further = terms_at(row * width + column, column, inverse);
      along = add_dot(along, further.scaled, further.normed);
    }
    along = block_sum(along) / width;

    for (int column = own; column < width; column += stride) {
      const i64 at = row * width + column;
      const int left = width - column;
      if (column == own) {
        FOR_EACH(i, N) own_dgain[i] = fma(terms.upstream[i], terms.normed[i], own_dgain[i]);
      } else {
        terms = terms_at(at, column, inverse);
        auto so_far = load<N>(dgain + column, row == first ? 0 : left);
        FOR_EACH(i, N) so_far[i] = fma(terms.upstream[i], terms.normed[i], so_far[i]);
        store(dgain + column, left, so_far);
      }
      Pack<W, N> grad;
      FOR_EACH(i, N) grad[i] = (terms.scaled[i] - terms.normed[i] * along) * inverse;
      if (dtotal) {
        const auto carried = load<N>(dtotal + at, left);
        FOR_EACH(i, N) grad[i] += carried[i];
      }
      store(dx + at, left, grad);
      if (dbranch) {
        FOR_EACH(i, N) grad[i] = rounded<T>(grad[i]);
        mask.template apply<T>(grad, at, nullptr);
        store(dbranch + at, left, grad);
      }
    }
  }
  store(dgain + own, width - own, own_dgain);
}
