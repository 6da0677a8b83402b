// out = silu(gate) * up. A row of `gate_up` is `width` gates and then `width` ups; `out` is [rows, width].
// A thread has one pack of each. Outputs are overwritten.
#include "common/pack.cuh"

template <class T> __global__ void swiglu(const T* gate_up, T* out, int width) {
  constexpr int N = PACK<T>;
  const RowPack<N> at(width);
  if (at.left <= 0) return;
  const i64 gates = at.row * 2 * width + at.column;
  const auto gate = load<N>(gate_up + gates, at.left);
  auto up = load<N>(gate_up + gates + width, at.left);
  FOR_EACH(i, N) up[i] *= sigmoid_for<T>(gate[i]) * gate[i];
  store(out + at.row * width + at.column, at.left, up);
}

// silu' = sigmoid * (1 + gate * (1 - sigmoid))
template <class T> __global__ void swiglu_backward(const T* dout, const T* gate_up, T* dgate_up, int width) {
  constexpr int N = PACK<T>;
  const RowPack<N> at(width);
  if (at.left <= 0) return;
  const i64 gates = at.row * 2 * width + at.column;
  const auto gate = load<N>(gate_up + gates, at.left), up = load<N>(gate_up + gates + width, at.left);
  const auto upstream = load<N>(dout + at.row * width + at.column, at.left);
  Pack<Wide<T>, N> dgate, dup;
  FOR_EACH(i, N) {
    const auto sigmoid = sigmoid_for<T>(gate[i]), through = upstream[i] * sigmoid;
    dgate[i] = through * up[i] * (1 + gate[i] * (1 - sigmoid));
    dup[i] = through * gate[i];
  }
  store(dgate_up + gates, at.left, dgate);
  store(dgate_up + gates + width, at.left, dup);
}
