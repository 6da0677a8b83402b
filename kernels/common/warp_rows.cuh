// Attention with one warp a row, for any dtype and head size. The other side's rows come 32 at a time: each
// lane scores one of them, and then the lanes turn to the columns and add the rows up with those weights.
// A head wider than SLICE takes several blocks along y, each of which scores again and keeps its own columns.
#pragma once
#include "common/softmax.cuh"

constexpr int ROW_WARPS = 4;
constexpr int SLICE = 128;

DEVICE i64 warp_task() { return i64(blockIdx.x) * ROW_WARPS + warp_index(); }

template <class T> DEVICE Wide<T> dot(const T* a, const T* b, int size) {
  Wide<T> total = 0;
  for (int at = 0; at < size; at += PACK<T>) {
    total = add_dot(total, load<PACK<T>>(a + at, size - at), load<PACK<T>>(b + at, size - at));
  }
  return total;
}

// This block's slice of one row of a head, spread over the lanes of a warp.
template <class W> struct RowSlice {
  static constexpr int CELLS = SLICE / WARP;
  W cells[CELLS] = {};

  static DEVICE int column(int cell) { return blockIdx.y * SLICE + cell * WARP + lane_index(); }

  DEVICE void scale(W factor) { FOR_EACH(i, CELLS) cells[i] *= factor; }

  template <class T> DEVICE void add(W weight, const T* row, int size) {
    FOR_EACH(i, CELLS) if (column(i) < size) cells[i] = fma(weight, widen(row[column(i)]), cells[i]);
  }

  // Adds `count` rows, at most a warp's worth, each times the `weight` of the lane with its index.
  template <class T> DEVICE void add_rows(W weight, const T* rows, int stride, int count, int size) {
    __shared__ W weights[ROW_WARPS][WARP];
    weights[warp_index()][lane_index()] = weight;
    __syncwarp();
    for (int row = 0; row < min(count, WARP); ++row, rows += stride) add(weights[warp_index()][row], rows, size);
    __syncwarp();  // the next call writes the same cells
  }

  template <class T> DEVICE void write(T* row, int size, W factor) const {
    FOR_EACH(i, CELLS) if (column(i) < size) row[column(i)] = narrow<T>(cells[i] * factor);
  }
};

// One query's softmax over some keys, and its values mixed by the unnormalised probabilities,
// each times the `multiplier` of its key.
template <class T> struct Attended {
  using W = Wide<T>;
  OnlineSoftmax<T, WARP> softmax;
  RowSlice<W> mixed;

  struct One { DEVICE W operator()(int) const { return 1; } };

  template <class Multiplier = One>
  DEVICE Attended(const T* query, const T* keys, const T* values, i64 stride, int begin, int end, int size, W scale,
                  Multiplier multiplier = {}) {
    for (int first = begin; first < end; first += WARP) {
      const int key = first + lane_index();
      W score[1] = {key < end ? dot(query, keys + key * stride, size) * scale : masked<W>()};
      mixed.scale(softmax.step(score));
      mixed.add_rows(score[0] * multiplier(key), values + first * stride, stride, end - first, size);
    }
  }
};
