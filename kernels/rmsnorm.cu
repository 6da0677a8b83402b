// Dropout, residual add and norm in one pass, with the bits of the separate ops and no stored mask.
//
//   total = x + dropout(branch + branch_bias)      c = total - mean(total)      rstd = 1 / sqrt(mean(c^2) + eps)
//   n = c * rstd      y = n * gain + bias          g = dy * gain                dgain = sum(dy * n)      dbias = sum(dy)
//   dx = (g - mean(g) - n * mean(g * n)) * rstd + dtotal      dbranch = dropout(dx)      dbranch_bias = sum(dbranch)
//
// With no `mean` it is an RMS norm, which subtracts neither mean. Only the BIASED form looks at that and the biases.
// Matrices are [rows, width]; `branch`, `y` and their gradients are T, `x`, `total` and theirs X, the rest wide.
// A block works on a row at a time, and a thread keeps its pack of the row in registers across the row's sum.
// Only in rows wider than the block does a thread have further packs, which it reads a second time.
#include "common/random.cuh"
#include "common/sums.cuh"

constexpr int NORM_THREADS = 512;

// With no `branch`, `x` itself is normalised and `total` is not written.
template <class T, class X, bool BIASED, class W = Wide<T>>
__global__ void __launch_bounds__(NORM_THREADS)
rmsnorm(const X* x, const T* branch, const W* branch_bias, const W* gain, const W* bias, X* total, T* y, W* mean,
        W* rstd, double* flag, int width, W eps, const Cursor* cursor, u64 key, u64 offset) {
  constexpr int N = PACK<W>;
  const Mask<W> mask{cursor, key, offset};
  const i64 row = i64(blockIdx.x) * width;
  const int own = threadIdx.x * N, stride = blockDim.x * N;

  Pack<W, N> kept = {};
  W squares = 0, centre = 0;
  for (int column = own; column < width; column += stride) {
    const int left = width - column;
    auto sum = load<N>(x + row + column, left);
    if (branch) {
      auto added = load<N>(branch + row + column, left);
      if (BIASED && branch_bias) {
        add_row(added, branch_bias + column, left);
        FOR_EACH(i, N) added[i] = rounded<T>(added[i]);
      }
      mask.template apply<T>(added, row + column, flag);
      FOR_EACH(i, N) sum[i] += added[i];
      store(total + row + column, left, sum);
    }
    squares = add_dot(squares, sum, sum);
    FOR_EACH(i, N) centre += sum[i];
    if (column == own) kept = sum;
  }
  const auto total_at = [&](int column) {
    return column == own ? kept : load<N>((branch ? total : x) + row + column, width - column);
  };

  const bool centred = BIASED && mean;
  centre = centred ? block_sum(centre) / width : 0;
  if (centred) {
    squares = 0;
    for (int column = own; column < width; column += stride) {
      auto apart = total_at(column);
      FOR_EACH(i, N) apart[i] = column + i < width ? apart[i] - centre : 0;
      squares = add_dot(squares, apart, apart);
    }
    if (threadIdx.x == 0) mean[blockIdx.x] = centre;
  }
  const W inverse = 1 / sqrt(block_sum(squares) / width + eps);
  if (threadIdx.x == 0) rstd[blockIdx.x] = inverse;

  for (int column = own; column < width; column += stride) {
    const int left = width - column;
    auto values = total_at(column);
    const auto gains = load<N>(gain + column, left);
    FOR_EACH(i, N) values[i] = (values[i] - centre) * inverse * gains[i];
    if (BIASED && bias) add_row(values, bias + column, left);
    store(y + row + column, left, values);
  }
}

// A sum down the columns of a block's rows, into its row of `partials`, which is null if nobody wants it.
template <class W> struct ColumnSums {
  static constexpr int N = PACK<W>;
  W* partials;
  int width;
  Pack<W, N> own = {};

  DEVICE W* at(int column) const { return partials + i64(blockIdx.x) * width + column; }

  DEVICE void add(int column, bool first_row, const Pack<W, N>& terms, const Pack<W, N>* factors = nullptr) {
    if (!partials) return;
    const bool kept = column == threadIdx.x * N;
    auto sum = kept ? own : load<N>(at(column), first_row ? 0 : width - column);
    FOR_EACH(i, N) sum[i] = fma(terms[i], factors ? (*factors)[i] : W(1), sum[i]);
    if (kept) own = sum;
    else store(at(column), width - column, sum);
  }

  DEVICE void finish() const {
    if (partials) store(at(threadIdx.x * N), width - int(threadIdx.x) * N, own);
  }
};

// A block takes `each` consecutive rows, and leaves their sums in its row of each partial, for an ordered pass.
template <class T, class X, bool BIASED, class W = Wide<T>>
__global__ void __launch_bounds__(NORM_THREADS)
rmsnorm_backward(const T* dy, const X* dtotal, const X* total, const W* gain, const W* mean, const W* rstd, X* dx,
                 T* dbranch, W* partial_dgain, W* partial_dbias, W* partial_dbranch_bias, i64 rows, int each, int width,
                 const Cursor* cursor, u64 key, u64 offset) {
  constexpr int N = PACK<W>;
  const Mask<W> mask{cursor, key, offset};
  const i64 first = i64(blockIdx.x) * each, end = min(first + each, rows);
  const int own = threadIdx.x * N, stride = blockDim.x * N;
  const bool centred = BIASED && mean;
  ColumnSums<W> dgain{partial_dgain, width}, dbias{BIASED ? partial_dbias : nullptr, width};
  ColumnSums<W> dbranch_bias{BIASED ? partial_dbranch_bias : nullptr, width};

  struct Terms { Pack<W, N> upstream, normed, scaled; };
  const auto own_gains = load<N>(gain + own, width - own);
  for (i64 row = first; row < end; ++row) {
    const W inverse = rstd[row], centre = centred ? mean[row] : 0;
    W along = 0, shift = 0;  // how much of the gradient only rescales the row, and how much only moves it
    const auto terms_at = [&](int column) {
      const int left = width - column;
      Terms terms{load<N>(dy + row * width + column, left), load<N>(total + row * width + column, left), own_gains};
      if (column != own) terms.scaled = load<N>(gain + column, left);
      FOR_EACH(i, N) {
        terms.normed[i] = (terms.normed[i] - centre) * inverse;
        terms.scaled[i] *= terms.upstream[i];
      }
      return terms;
    };
    const auto count = [&](const Terms& terms) {
      along = add_dot(along, terms.scaled, terms.normed);
      FOR_EACH(i, N) shift += terms.scaled[i];
    };
    Terms terms = terms_at(own);
    count(terms);
    for (int column = own + stride; column < width; column += stride) count(terms_at(column));
    along = block_sum(along) / width;
    shift = centred ? block_sum(shift) / width : 0;

    for (int column = own; column < width; column += stride) {
      const i64 at = row * width + column;
      const int left = width - column;
      if (column != own) terms = terms_at(column);
      dgain.add(column, row == first, terms.upstream, &terms.normed);
      dbias.add(column, row == first, terms.upstream);
      Pack<W, N> grad;
      FOR_EACH(i, N) grad[i] = (terms.scaled[i] - shift - terms.normed[i] * along) * inverse;
      if (dtotal) add_row(grad, dtotal + at, left);
      store(dx + at, left, grad);
      if (dbranch) {
        FOR_EACH(i, N) grad[i] = rounded<T>(grad[i]);
        mask.template apply<T>(grad, at, nullptr);
        store(dbranch + at, left, grad);
        dbranch_bias.add(column, row == first, grad);
      }
    }
  }
  dgain.finish();
  dbias.finish();
  dbranch_bias.finish();
}
