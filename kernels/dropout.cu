// Dropout over a flat array, one pack a thread. Outputs are overwritten; the flag is only ever raised.
#include "common/random.cuh"

// out = the multiplier itself
template <class W>
__global__ void dropout_mask(W* out, i64 size, const Cursor* cursor, u64 key, u64 offset) {
  constexpr int N = PACK<W>;
  const i64 at = flat_pack<N>();
  if (at >= size) return;
  store(out + at, size - at, Mask<W>{cursor, key, offset}.template at<N>(at));
}

// y = x * multiplier, which is also its own gradient
template <class T>
__global__ void dropout(const T* x, T* y, double* flag, i64 size, const Cursor* cursor, u64 key, u64 offset) {
  constexpr int N = PACK<T>;
  const i64 at = flat_pack<N>();
  if (at >= size) return;
  auto values = load<N>(x + at, size - at);
  Mask<Wide<T>>{cursor, key, offset}.template apply<T>(values, at, flag);
  store(y + at, size - at, values);
}

template <class T> __global__ void flag_nonfinite(const T* x, double* flag, i64 size) {
  constexpr int N = PACK<T>;
  const i64 at = flat_pack<N>();
  if (at >= size) return;
  const auto values = load<N>(x + at, size - at);
  FOR_EACH(i, N) flag_unless_finite(values[i], flag);
}
