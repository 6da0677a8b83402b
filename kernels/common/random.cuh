// SplitMix64 words, and the dropout masks that they decide. This mirrors gpudrop/rng.py.
#pragma once
#include "common/pack.cuh"

constexpr u64 GAMMA = 0x9e3779b97f4a7c15;

DEVICE u64 mix(u64 z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

DEVICE u64 word(u64 key, u64 cursor) { return mix(key + GAMMA * (cursor + 1)); }

// Where a forward's words begin, and its probability. It lies in device memory, so that one launch serves every step.
struct Cursor {
  u64 position, threshold;
  double double_scale;
  float float_scale;

  template <class W> DEVICE W scale() const {
    if constexpr (SAME<W, double>) return double_scale;
    else return float_scale;
  }
};

// A word for each element.
template <class W> struct Mask {
  const Cursor* cursor;  // null for no dropout
  u64 key, offset;
  W scale = cursor ? cursor->scale<W>() : 1;  // the rest is read for each pack, as it would spill from registers

  // The multipliers of elements `first` to `first + N - 1`.
  template <int N> DEVICE Pack<W, N> at(i64 first) const {
    const u64 start = cursor->position + offset + first, threshold = cursor->threshold;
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

// The mask of attention's probabilities: a matrix of queries by keys for each head of each sequence. A word decides
// four cells with 16 bits each, those of two queries and two keys that are eight apart. `mma` gives all four to one
// thread, whichever side it has along its rows. Without ACTIVE, nothing is read or dropped.
template <class W, bool ACTIVE> struct AttentionMask {
  u64 start;  // what `mix` makes the first word of
  u32 side, least;  // a matrix has `side * side` words, and a cell is kept if its bits, put at the top, reach `least`
  W scale = 1;

  DEVICE AttentionMask(const Cursor* cursor, u64 key, u64 offset, int length) {
    if (!ACTIVE) return;
    start = key + GAMMA * (cursor->position + offset + 1);
    side = (length + 15) / 16 * 8;
    least = cursor->threshold >> 48 << 16;
    scale = cursor->scale<W>();
  }

  static DEVICE u32 pair_of(u32 position) { return position / 16 * 8 + position % 8; }

  // What `mix` makes a word of, by the pair of queries and the pair of keys.
  DEVICE u64 state(u32 matrix, u32 queries, u32 keys) const {
    return start + GAMMA * ((u64(matrix) * side + queries) * side + keys);
  }

  // For the first or the second of the word's queries and of its keys.
  DEVICE bool keeps(u64 word, int query, int key) const { return u32(word >> 32 * query) << 16 * (1 - key) >= least; }

  DEVICE W multiplier(u32 matrix, u32 query, u32 key) const {
    if (!ACTIVE) return 1;
    return keeps(mix(state(matrix, pair_of(query), pair_of(key))), query / 8 % 2, key / 8 % 2) ? scale : 0;
  }
};
