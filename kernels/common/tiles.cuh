// Tensor-core building blocks for attention. A block of four warps owns 64 rows of a head, 16 a warp, and the
// other side's rows stream past them through shared memory.
#pragma once
#include "common/sums.cuh"

constexpr int TILE_THREADS = 128;
constexpr int WARP_ROWS = 16;
constexpr int OWN_ROWS = 64;

DEVICE uint4* dynamic_shared() {
  extern __shared__ uint4 chunks[];
  return chunks;
}

// ROWS x SIZE 16-bit values in shared memory, as 16-byte chunks. A row's chunks are permuted by its index, so
// that the eight rows that `ldmatrix` reads together lie in different banks.
template <int ROWS, int SIZE> struct Tile {
  static constexpr int ROW_CHUNKS = SIZE / 8, CHUNKS = ROWS * ROW_CHUNKS;
  uint4* chunks;

  DEVICE uint4* at(int row, int chunk) const {
    const int twist = ROW_CHUNKS >= 8 ? row % 8 : row / 2 % 4;
    return chunks + row * ROW_CHUNKS + (chunk ^ twist);
  }

  // Starts to copy the rows from `first` on. Those past `length` become zeros.
  template <class T> DEVICE void fetch(const T* rows, i64 stride, int first, int length) const {
    static_assert(CHUNKS % TILE_THREADS == 0);
    FOR_EACH(turn, CHUNKS / TILE_THREADS) {
      const int row = turn * (TILE_THREADS / ROW_CHUNKS) + threadIdx.x / ROW_CHUNKS;
      const int chunk = threadIdx.x % ROW_CHUNKS;
      const T* source = rows + min(first + row, length - 1) * stride;
      ptx::copy_async(at(row, chunk), reinterpret_cast<const uint4*>(source) + chunk, first + row < length);
    }
  }
};

// Two streamed tiles that travel together, double-buffered: one pair is read while the next arrives.
template <int ROWS, int SIZE> struct TilePairs {
  static constexpr int CHUNKS = 4 * Tile<ROWS, SIZE>::CHUNKS;
  uint4* chunks;

  DEVICE Tile<ROWS, SIZE> first(int turn) const { return {chunks + turn % 2 * (CHUNKS / 2)}; }
  DEVICE Tile<ROWS, SIZE> second(int turn) const { return {first(turn).chunks + CHUNKS / 4}; }
};

// After this, every fetch has landed, and no warp still reads the tiles of the turn that ends here.
DEVICE void finish_turn() {
  ptx::wait_for_copies();
  __syncthreads();
}

// A warp's own 16 rows as the left side of products: held in registers if there is room, else read each time.
template <int SIZE, bool HELD> struct OwnRows {
  Tile<OWN_ROWS, SIZE> tile;
  u32 held[HELD ? SIZE / 16 : 1][4];

  DEVICE explicit OwnRows(Tile<OWN_ROWS, SIZE> tile) : tile(tile) {
    if constexpr (HELD) FOR_EACH(k, SIZE / 16) read(held[k], k);
  }

  DEVICE void get(u32 (&a)[4], int k) const {
    if constexpr (HELD) FOR_EACH(i, 4) a[i] = held[k][i];
    else read(a, k);
  }

 private:
  DEVICE void read(u32 (&a)[4], int k) const {
    ptx::load_matrices<false>(a, tile.at(warp_index() * WARP_ROWS + lane_index() % 16, 2 * k + lane_index() / 16));
  }
};

// 16 x COLUMNS floats across a warp, as `mma` leaves them. A thread has cells of two rows, its `half`s, and
// shares each row with three neighbouring lanes.
template <class T, int COLUMNS> struct Fragment {
  static constexpr int CELLS = COLUMNS / 4, LANES = 4;
  float cells[2][CELLS] = {};

  static DEVICE int row(int half) { return warp_index() * WARP_ROWS + lane_index() / LANES + 8 * half; }
  static DEVICE int column(int cell) { return cell / 2 * 8 + lane_index() % LANES * 2 + cell % 2; }

  DEVICE void scale(int half, float factor) { FOR_EACH(i, CELLS) cells[half][i] *= factor; }

  // Adds the dot product of each of the warp's own rows with each row of `other`.
  template <int SIZE, bool HELD> DEVICE void add_dots(const OwnRows<SIZE, HELD>& own, Tile<COLUMNS, SIZE> other) {
    const int lane = lane_index();
    FOR_EACH(k, SIZE / 16) {
      u32 a[4], b[4];
      own.get(a, k);
      FOR_EACH(n, COLUMNS / 16) {
        ptx::load_matrices<false>(b, other.at(16 * n + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
        add_product(n, a, b);
      }
    }
  }

  // Adds `weights` times `other`. The weights go from one product's output to the next's input in registers.
  template <int ROWS> DEVICE void add_mix(const Fragment<T, ROWS>& weights, Tile<ROWS, COLUMNS> other) {
    FOR_EACH(k, ROWS / 16) {
      u32 a[4], b[4];
      FOR_EACH(i, 4) a[i] = weights.pair(i % 2, 2 * k + i / 2);
      FOR_EACH(n, COLUMNS / 16) {
        ptx::load_matrices<true>(b, other.at(16 * k + lane_index() % 16, 2 * n + lane_index() / 16));
        add_product(n, a, b);
      }
    }
  }

  DEVICE u32 pair(int half, int chunk) const {
    return ptx::round_pair<T>(cells[half][2 * chunk], cells[half][2 * chunk + 1]);
  }

  // Rounds and stores the rows that lie before `length`. They pass through the warp's own part of `staging`,
  // which must no longer be needed, so that the stores are 16 bytes wide.
  DEVICE void write(Tile<OWN_ROWS, COLUMNS> staging, T* rows, i64 stride, int first, int length) const {
    constexpr int ROW_CHUNKS = COLUMNS / 8;
    FOR_EACH(half, 2) FOR_EACH(chunk, ROW_CHUNKS) {
      reinterpret_cast<u32*>(staging.at(row(half), chunk))[lane_index() % LANES] = pair(half, chunk);
    }
    __syncwarp();
    FOR_EACH(turn, WARP_ROWS * ROW_CHUNKS / WARP) {
      const int row = warp_index() * WARP_ROWS + turn * (WARP / ROW_CHUNKS) + lane_index() / ROW_CHUNKS;
      const int chunk = lane_index() % ROW_CHUNKS;
      if (first + row >= length) continue;
      reinterpret_cast<uint4*>(rows + (first + row) * stride)[chunk] = *staging.at(row, chunk);
    }
  }

 private:
  // One 16x16 product, into the columns from `16 * n` on.
  DEVICE void add_product(int n, const u32 (&a)[4], const u32 (&b)[4]) {
    FOR_EACH(j, 2) {
      const int i = 4 * n + 2 * j;
      ptx::mma<T>(cells[0][i], cells[0][i + 1], cells[1][i], cells[1][i + 1], a, b[2 * j], b[2 * j + 1]);
    }
  }
};
