// SplitMix64 words, and the dropout mask that they decide. This mirrors gpudrop/rng.py.
#pragma once
#include "common/pack.cuh"

constexpr u64 GAMMA = 0x9e3779b97f4a7c15;

DEVICE u64 mix(u64 z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

DEVICE u64 word(u64 key, u64 cursor) { return mix(key + GAMMA * (cursor + 1)); }

// The cursor is read from device memory, so that the same launch serves every step.
template <class W> struct Mask {
  const u64* cursor;  // null for no dropout
  u64 key, offset, threshold;
  W scale;

  // The multipliers of elements `first` to `first + N - 1`.
  template <int N> DEVICE Pack<W, N> at(i64 first) const {
    const u64 start = *cursor + offset + first;
    Pack<W, N> multipliers;
    FOR_EACH(i, N) multipliers[i] = word(key, start + i) >= threshold ? scale : 0;
    return multipliers;
  }

  // Dropout of values of type T. It is a product, so a dropped -4 is -0 and a dropped NaN stays NaN.
  template <class T, int N> DEVICE void apply(Pack<W, N>& values, i64 first, double* flag) const {
    if (!cursor) return;
    const auto multipliers = at<N>(first);
    W poison = 0;  // NaN if any value is not finite
    FOR_EACH(i, N) {
      values[i] = rounded<T>(values[i] * multipliers[i]);
      poison = fma(values[i], W(0), poison);
    }
    flag_unless_finite(poison, flag);
  }
};
