// Functions of one or two elements, one pack a thread. Outputs are overwritten.
// These kernels wait on memory, so the function and each array's type (T, or wide) are chosen by uniform
// branches rather than by templates, which keeps the number of forms to compile small.
#include "common/gelu.cuh"
#include "common/pack.cuh"

enum Unary { COPY, RELU, GELU, SILU, TANH, SQRT, EXP, LOG, SIGMOID, SOFTPLUS };  // in the order of `ops.Unary`
enum Binary { ADD, SUB, MUL, DIV, KEEP, DROP, MIN, MAX, LESS, AT_MOST };         // in the order of `ops.Binary`

template <class T> using Values = Pack<Wide<T>, PACK<T>>;

template <class T> DEVICE Values<T> read(const void* array, bool wide, i64 at, i64 left) {
  if (IS_16_BIT<T> && wide) return load<PACK<T>>(static_cast<const Wide<T>*>(array) + at, left);
  return load<PACK<T>>(static_cast<const T*>(array) + at, left);
}

template <class T> DEVICE void write(void* array, bool wide, i64 at, i64 left, const Values<T>& values) {
  if (IS_16_BIT<T> && wide) store(static_cast<Wide<T>*>(array) + at, left, values);
  else store(static_cast<T*>(array) + at, left, values);
}

template <class W> DEVICE W value_of(int kind, W x) {
  switch (kind) {
    case RELU: return x <= 0 ? 0 : x;
    case GELU: return x * sigmoid_for<W>(gelu_logit(x));
    case SILU: return x * sigmoid_for<W>(x);
    case TANH: return tanh(x);
    case SQRT: return sqrt(x);
    case EXP: return exp(x);
    case LOG: return log(x);
    case SIGMOID: return sigmoid_for<W>(x);
    case SOFTPLUS: return (x > 0 ? x : 0) + log1p(exp(-fabs(x)));
    default: return x;
  }
}

template <class W> DEVICE W slope_of(int kind, W x) {
  switch (kind) {
    case RELU: return x > 0;
    case GELU: {
      const W gate = sigmoid_for<W>(gelu_logit(x));
      return gate + x * gate * (1 - gate) * W(GELU_SCALE) * (1 + W(3 * GELU_CUBE) * x * x);
    }
    case SILU: {
      const W gate = sigmoid_for<W>(x);
      return gate * (1 + x * (1 - gate));
    }
    case TANH: return 1 - tanh(x) * tanh(x);
    case SQRT: return W(0.5) / sqrt(x);
    case EXP: return exp(x);
    case LOG: return 1 / x;
    case SIGMOID: return sigmoid_for<W>(x) * sigmoid_for<W>(-x);  // `1 - sigmoid` would be lost far above zero
    case SOFTPLUS: return sigmoid_for<W>(x);
    default: return 1;
  }
}

template <class W> DEVICE W combined(int kind, W a, W b) {
  switch (kind) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case KEEP: return b != 0 ? a : 0;
    case DROP: return b != 0 ? 0 : a;
    case MIN: return a <= b || a != a ? a : b;
    case MAX: return a >= b || a != a ? a : b;
    case LESS: return a < b;
    default: return a <= b;
  }
}

template <class T> __global__ void unary(const void* x, bool x_wide, void* y, bool y_wide, i64 size, int kind) {
  const i64 at = flat_pack<PACK<T>>();
  if (at >= size) return;
  auto values = read<T>(x, x_wide, at, size - at);
  FOR_EACH(i, PACK<T>) values[i] = value_of(kind, values[i]);
  write<T>(y, y_wide, at, size - at, values);
}

template <class T> __global__ void unary_backward(const T* dy, const T* x, T* dx, i64 size, int kind) {
  const i64 at = flat_pack<PACK<T>>();
  if (at >= size) return;
  const auto values = load<PACK<T>>(x + at, size - at);
  auto grad = load<PACK<T>>(dy + at, size - at);
  FOR_EACH(i, PACK<T>) grad[i] *= slope_of(kind, values[i]);
  store(dx + at, size - at, grad);
}

// `out` is [outer, middle, inner]. An operand has a stride for each axis, 0 where it is broadcast.
template <class T>
__global__ void binary(const void* a, bool a_wide, i64 a_outer, i64 a_middle, int a_inner,
                       const void* b, bool b_wide, i64 b_outer, i64 b_middle, int b_inner,
                       void* out, bool out_wide, i64 outer, i64 middle, i64 inner, int kind) {
  constexpr int N = PACK<T>;
  const i64 padded = (inner + N - 1) / N * N, row = flat_pack<N>() / padded, column = flat_pack<N>() % padded;
  if (row >= outer * middle) return;
  const auto operand = [&](const void* array, bool wide, i64 by_outer, i64 by_middle, int by_inner) {
    const i64 at = row / middle * by_outer + row % middle * by_middle + column * by_inner;
    auto values = read<T>(array, wide, at, by_inner ? inner - column : 1);
    if (!by_inner) FOR_EACH(i, N) values[i] = values[0];
    return values;
  };
  auto values = operand(a, a_wide, a_outer, a_middle, a_inner);
  const auto others = operand(b, b_wide, b_outer, b_middle, b_inner);
  FOR_EACH(i, N) values[i] = combined(kind, values[i], others[i]);
  write<T>(out, out_wide, row * inner + column, inner - column, values);
}
