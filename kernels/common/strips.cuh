// Products of small matrices in any dtype. A warp holds a strip of 16 rows in registers, as `mma` leaves a result, and
// multiplies it by a tile that all the block's warps read. 16-bit values go through the tensor cores, and their tiles
// lie in shared memory. Wider ones take plain FMAs, and their tiles stay where they are, as they would not fit.
#pragma once
#include "common/sums.cuh"

constexpr int STRIP_ROWS = 16, STRIP_WARPS = 4;  // the warps of a block

template <class T> constexpr bool ON_TENSOR_CORES = IS_16_BIT<T> && __CUDA_ARCH__ >= 750;

template <class T> struct Tile {
  T* base;
  int stride;

  DEVICE T& operator()(int row, int column) const { return base[row * stride + column]; }
  DEVICE Tile from(int row, int column) const { return {&(*this)(row, column), stride}; }
};

// Each row has a spare pack at its end, which puts eight neighbouring rows in different banks.
template <class T, int ROWS, int COLUMNS> struct alignas(16) SharedTile {
  T cells[ROWS][COLUMNS + PACK<T>];

  DEVICE Tile<T> tile() { return {cells[0], COLUMNS + PACK<T>}; }
};

// Room for an aligned, contiguous matrix of global memory. Its tile may be read after `finish_fetches`.
template <class T, int ROWS, int COLUMNS, bool COPIED = ON_TENSOR_CORES<T>> struct Fetched {
  DEVICE Tile<T> fetch(T* source) { return {source, COLUMNS}; }
};

template <class T, int ROWS, int COLUMNS> struct Fetched<T, ROWS, COLUMNS, true> : SharedTile<T, ROWS, COLUMNS> {
  DEVICE Tile<T> fetch(T* source) {
    for (int at = threadIdx.x * PACK<T>; at < ROWS * COLUMNS; at += blockDim.x * PACK<T>) {
      uint4* target = reinterpret_cast<uint4*>(&this->cells[at / COLUMNS][at % COLUMNS]);
      ptx::copy_async(target, reinterpret_cast<const uint4*>(source + at), true);
    }
    return this->tile();
  }
};

DEVICE void finish_fetches() {
  ptx::wait_for_copies();
  __syncthreads();
}

#define FOR_EACH_CELL(half, i, strip) FOR_EACH(half, 2) FOR_EACH(i, (strip).CELLS)

// A thread has a part of two rows, its `half`s, and shares each with three neighbouring lanes.
DEVICE int strip_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int strip_column(int cell) { return cell / 2 * 8 + lane_index() % 4 * 2 + cell % 2; }

// Without tensor cores, a warp's lanes pass each other the left side of a product through here, so many columns at once.
constexpr int PASSED = 32;
template <class W> DEVICE Tile<W> passing_tile() {
  __shared__ W cells[STRIP_WARPS][STRIP_ROWS][PASSED + 1];
  return {cells[warp_index()][0], PASSED + 1};
}

template <class T, int COLUMNS> struct Strip {
  using W = Wide<T>;
  static constexpr int CELLS = COLUMNS / 4;
  W cells[2][CELLS] = {};

  static DEVICE Strip of(Tile<T> tile) {
    Strip strip;
    FOR_EACH_CELL(half, i, strip) strip.cells[half][i] = widen(tile(strip_row(half), strip_column(i)));
    return strip;
  }

  static DEVICE Strip transposing(Tile<T> tile) {
    Strip strip;
    FOR_EACH_CELL(half, i, strip) strip.cells[half][i] = widen(tile(strip_column(i), strip_row(half)));
    return strip;
  }

  // A factor of 0 clears a cell, whatever it held.
  static DEVICE W scaled(W x, W factor) { return factor == 0 ? 0 : x * factor; }

  DEVICE Strip times_columns(const W* factors) const {
    Strip strip;
    FOR_EACH_CELL(half, i, strip) strip.cells[half][i] = scaled(cells[half][i], factors[strip_column(i)]);
    return strip;
  }

  DEVICE Strip times_rows(W upper, W lower) const {
    Strip strip;
    FOR_EACH_CELL(half, i, strip) strip.cells[half][i] = scaled(cells[half][i], half ? lower : upper);
    return strip;
  }

  // This thread's share of the dot product of one of its rows with the same row of a tile.
  DEVICE W dot(int half, Tile<T> tile) const {
    W sum = 0;
    FOR_EACH(i, CELLS) sum = fma(cells[half][i], widen(tile(strip_row(half), strip_column(i))), sum);
    return sum;
  }

  // Adds `left @ right`, and `left @ right.T`. On tensor cores, `left` is first rounded to T.
  template <int DEPTH> DEVICE void add_mix(const Strip<T, DEPTH>& left, Tile<T> right) { add<false>(left, right); }
  template <int DEPTH> DEVICE void add_dots(const Strip<T, DEPTH>& left, Tile<T> right) { add<true>(left, right); }

  // To global memory, as far as there is room. Neighbours trade cells, so that each stores four in a row.
  template <class U> DEVICE void write(U* target, int stride, int rows = STRIP_ROWS, int columns = COLUMNS) const {
    const bool odd = lane_index() % 2;
    FOR_EACH(half, 2) FOR_EACH(n, COLUMNS / 16) {
      Pack<W, 4> pack;
      FOR_EACH(i, 2) {
        const W early = cells[half][4 * n + i], late = cells[half][4 * n + 2 + i];
        const W traded = __shfl_xor_sync(ALL_LANES, odd ? early : late, 1);
        pack[i] = odd ? traded : early;
        pack[2 + i] = odd ? late : traded;
      }
      const int row = strip_row(half), column = 16 * n + 8 * odd + lane_index() % 4 / 2 * 4;
      if (row < rows) store(target + row * stride + column, columns - column, pack);
    }
  }

 private:
  template <bool TRANSPOSED, int DEPTH> DEVICE void add(const Strip<T, DEPTH>& left, Tile<T> right) {
    if constexpr (ON_TENSOR_CORES<T>) {
      FOR_EACH(k, DEPTH / 16) {
        u32 a[4], b[4];
        FOR_EACH(i, 4) {
          a[i] = ptx::round_pair<T>(left.cells[i % 2][4 * k + i / 2 * 2], left.cells[i % 2][4 * k + i / 2 * 2 + 1]);
        }
        FOR_EACH(n, COLUMNS / 16) {
          if constexpr (TRANSPOSED) {
            const Tile<T> corner = right.from(16 * n, 16 * k);
            FOR_EACH(i, 4) b[i] = reinterpret_cast<u32&>(corner(strip_row(i / 2), strip_column(i % 2 * 2)));
          } else {
            ptx::load_transposed(b, &right(16 * k + lane_index() % 16, 16 * n + lane_index() / 16 * 8));
          }
          FOR_EACH(j, 2) {
            const int i = 4 * n + 2 * j;
            ptx::mma<T>(cells[0][i], cells[0][i + 1], cells[1][i], cells[1][i + 1], a, b[2 * j], b[2 * j + 1]);
          }
        }
      }
    } else {
      const Tile<W> passed = passing_tile<W>();
      FOR_EACH(part, DEPTH / PASSED) {
        __syncwarp();  // the last part has been read
        FOR_EACH(half, 2) FOR_EACH(i, PASSED / 4) {
          passed(strip_row(half), strip_column(i)) = left.cells[half][part * PASSED / 4 + i];
        }
        __syncwarp();
#pragma unroll 1
        for (int at = 0, k = part * PASSED; at < PASSED; ++at, ++k) {
          FOR_EACH(i, CELLS) {
            const W b = widen(TRANSPOSED ? right(strip_column(i), k) : right(k, strip_column(i)));
            FOR_EACH(half, 2) cells[half][i] = fma(passed(strip_row(half), at), b, cells[half][i]);
          }
        }
      }
    }
  }
};
