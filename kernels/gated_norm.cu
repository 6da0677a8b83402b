// The RMS norm of each row of [rows, size], times SiLU of a gate of the same shape. A row is one head of one token.
//
//   n = x / sqrt(mean(x^2) + eps)      y = n * gain * silu(gate)
//   g = dy * silu(gate) * gain         dx = (g - n * mean(g * n)) / sqrt(mean(x^2) + eps)
//
// `lanes` neighbouring lanes, a power of two, take a row, eight elements each. They go through `each` consecutive rows.
#include "common/sums.cuh"

constexpr int N = 8;

struct RowPart {
  i64 rows, run;
  int size, lanes, column;

  DEVICE RowPart(i64 rows, int size, int lanes)
      : rows(rows), run(flat_pack<1>() / lanes), size(size), lanes(lanes), column(threadIdx.x % lanes * N) {}

  // Lanes past the last row have nothing, but join in the shuffles.
  DEVICE int left(i64 row) const { return row < rows ? size - column : 0; }

  template <class T> DEVICE Pack<Wide<T>, N> read(const T* source, i64 row) const {
    return load<N>(source + row * size + column, left(row));
  }

  template <class T> DEVICE void write(T* target, i64 row, const Pack<Wide<T>, N>& values) const {
    store(target + row * size + column, left(row), values);
  }

  template <class W> DEVICE W mean_product(const Pack<W, N>& a, const Pack<W, N>& b) const {
    W sum = add_dot(W(0), a, b);
    for (int distance = 1; distance < lanes; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum / size;
  }
};

template <class T, class W = Wide<T>>
__global__ void gated_norm(const T* x, const T* gate, const W* gain, T* y, i64 rows, int size, int lanes, W eps) {
  const RowPart part(rows, size, lanes);
  auto values = part.read(x, part.run);
  const auto logit = part.read(gate, part.run), gains = part.read(gain, 0);
  const W inverse = 1 / sqrt(part.mean_product(values, values) + eps);
  FOR_EACH(i, N) values[i] *= inverse * gains[i] * (logit[i] * sigmoid_for<T>(logit[i]));
  part.write(y, part.run, values);
}

// Each run of rows leaves its sum in its row of any `partial_dgain`.
template <class T, class W = Wide<T>>
__global__ void gated_norm_backward(const T* dy, const T* x, const T* gate, const W* gain, T* dx, T* dgate,
                                    W* partial_dgain, i64 rows, int each, int size, int lanes, W eps) {
  const RowPart part(rows, size, lanes);
  const auto gains = part.read(gain, 0);
  Pack<W, N> dgain = {};
  for (int turn = 0; turn < each; ++turn) {
    const i64 row = part.run * each + turn;
    auto values = part.read(x, row), logit = part.read(gate, row), grad = part.read(dy, row);
    const W inverse = 1 / sqrt(part.mean_product(values, values) + eps);
    FOR_EACH(i, N) {
      const W opening = sigmoid_for<T>(logit[i]), through = grad[i] * opening;
      values[i] *= inverse;
      if (part.left(row) > 0) dgain[i] = fma(through * logit[i], values[i], dgain[i]);
      grad[i] = through * logit[i] * gains[i];
      logit[i] = (1 + logit[i] * (1 - opening)) * through * values[i] * gains[i];
    }
    const W along = part.mean_product(grad, values);
    FOR_EACH(i, N) grad[i] = (grad[i] - values[i] * along) * inverse;
    part.write(dx, row, grad);
    part.write(dgate, row, logit);
  }
  if (partial_dgain) store(partial_dgain + part.run * size + part.column, part.left(part.run * each), dgain);
}
