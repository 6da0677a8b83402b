// Tensor-core building blocks for attention. A block of four warps owns 64 rows of a head, 16 a warp, and reads
// them once. The other side's rows stream past them through shared memory.
#pragma once
#include "common/softmax.cuh"

constexpr int TILE_THREADS = 128;
constexpr int WARP_ROWS = 16;
constexpr int OWN_ROWS = 64;

// A head of 512 is too wide for one warp's registers. Its block has eight warps and owns 32 rows: two warps for each
// of four parts of the columns. `own_row` counts on through the parts, so it is measured from the block's `origin`.
template <int SIZE> struct Team {
  static constexpr int PARTS = SIZE > 256 ? 4 : 1, COLUMNS = SIZE / PARTS;
  static constexpr int THREADS = PARTS > 1 ? 2 * TILE_THREADS : TILE_THREADS, PART_THREADS = THREADS / PARTS;
  static constexpr int ROWS = PART_THREADS / WARP * WARP_ROWS;

  static DEVICE int part() { return PARTS > 1 ? threadIdx.x / PART_THREADS : 0; }
  static DEVICE int first_column() { return part() * COLUMNS; }
  static DEVICE int origin(int first_row) { return first_row - part() * ROWS; }
};

template <class Word> DEVICE Word* shared_at(u32 byte) {
  extern __shared__ uint4 chunks[];
  return reinterpret_cast<Word*>(reinterpret_cast<char*>(chunks) + byte);
}

// A thread has a part of two of the block's rows, its `half`s, and shares each with three neighbouring lanes.
constexpr int ROW_LANES = 4;
DEVICE int row_part() { return lane_index() % ROW_LANES; }
DEVICE int own_row(int half) { return warp_index() * WARP_ROWS + lane_index() / ROW_LANES + 8 * half; }

// One head's columns of an array with a row for each token. The rows from `stop` on are another sequence's, or none.
template <class T> struct Rows {
  T* base;
  int stride, stop;

  DEVICE T* operator[](int token) const { return base + i64(token) * stride; }
};

// Rows of SIZE 16-bit values lie in shared memory as 16-byte chunks. A row's chunks are permuted by its index, so that
// eight chunks that are read together lie in different banks: one from each of eight rows, or four from each of two.
// The permutation is an xor within runs of chunks, and repeats after eight rows. Where a row is no multiple of eight
// chunks, every other one already starts half way through the banks.
template <int SIZE> constexpr int RUN = SIZE % 64 == 0 ? 8 : 4;

template <int SIZE> DEVICE u32 byte_of(u32 row, u32 chunk) {
  const u32 twist = (row / 2 % 4 + row % 2 * 4) % RUN<SIZE>;
  return (row * (SIZE / 8) + (chunk ^ twist)) * 16;
}

// ROWS streamed rows. A thread's accesses are all a constant number of rows and chunks from one of three corners.
template <int ROWS, int SIZE> struct Tile {
  static constexpr int ROW_CHUNKS = SIZE / 8, BYTES = ROWS * ROW_CHUNKS * 16;
  static constexpr int FETCH_LANES = SIZE % 128 == 0 ? 16 : RUN<SIZE>;  // neighbours that copy from one row
  u32 start = 0;
  u32 for_fetch = ptx::kept(byte_of<SIZE>(threadIdx.x / FETCH_LANES, threadIdx.x % FETCH_LANES));
  u32 for_dots = ptx::kept(byte_of<SIZE>(lane_index() / ROW_LANES, row_part()));
  u32 for_mix = ptx::kept(byte_of<SIZE>(lane_index() % 16, lane_index() / 16));

  // `rows` is a multiple of 8, and `chunks` has no bit in common with the corner's own chunk.
  DEVICE uint4* at(u32 corner, int rows, int chunks) const {
    return shared_at<uint4>(start + (corner ^ chunks % RUN<SIZE> * 16)) + rows * ROW_CHUNKS + chunks / RUN<SIZE> * RUN<SIZE>;
  }

  // Starts to copy the rows from `first` on. Those past the sequence are not read, and become zeros.
  template <class T> DEVICE void fetch(Rows<const T> rows, int first) const {
    constexpr int ROWS_AT_ONCE = Team<SIZE>::THREADS / FETCH_LANES;
    static_assert(ROWS % ROWS_AT_ONCE == 0 && ROWS_AT_ONCE % 8 == 0);
    const int row = first + threadIdx.x / FETCH_LANES, left = rows.stop - row;
    const T* source = rows[row] + threadIdx.x % FETCH_LANES * 8;
    FOR_EACH(i, ROWS / ROWS_AT_ONCE) {
      FOR_EACH(j, ROW_CHUNKS / FETCH_LANES) {
        const uint4* chunk = reinterpret_cast<const uint4*>(source) + j * FETCH_LANES;
        ptx::copy_async(at(for_fetch, i * ROWS_AT_ONCE, j * FETCH_LANES), chunk, i * ROWS_AT_ONCE < left);
      }
      source += ROWS_AT_ONCE * rows.stride;
    }
  }
};

// Two streamed tiles that travel together, double-buffered: one pair is read while the next arrives.
template <int ROWS, int SIZE> struct TilePairs {
  static constexpr int BYTES = 4 * Tile<ROWS, SIZE>::BYTES;
  Tile<ROWS, SIZE> tile;

  DEVICE Tile<ROWS, SIZE> first(u32 turn) const { return slot(turn % 2 * 2); }
  DEVICE Tile<ROWS, SIZE> second(u32 turn) const { return slot(turn % 2 * 2 + 1); }

 private:
  DEVICE Tile<ROWS, SIZE> slot(u32 index) const { return {index * tile.BYTES, tile.for_fetch, tile.for_dots, tile.for_mix}; }
};

// After this, every fetch has landed, and no warp still reads the tiles of the turn that ends here.
DEVICE void finish_turn() {
  ptx::wait_for_copies();
  __syncthreads();
}

// A warp's own rows, as the left side of products. A thread has every fourth chunk of its two rows. That is not the
// order in which `mma` numbers the columns, but a dot product takes any order that both of its sides share.
// Columns from HELD on are not kept in registers, but in the thread's own cells of shared memory, from byte `parking`.
template <class T, int SIZE, int HELD = Team<SIZE>::COLUMNS> struct OwnRows {
  static constexpr int COLUMNS = Team<SIZE>::COLUMNS, THREADS = Team<SIZE>::THREADS;
  static constexpr int PARKED_BYTES = (COLUMNS - HELD) / 16 * THREADS * sizeof(uint4);
  uint4 held[HELD / 16];
  uint4* parked;

  // Rows past the sequence repeat its last.
  DEVICE OwnRows(Rows<const T> rows, int origin, u32 parking = 0) : parked(shared_at<uint4>(parking) + threadIdx.x) {
    const uint4* row[2];
    rows.base += Team<SIZE>::first_column();
    FOR_EACH(half, 2) row[half] = reinterpret_cast<const uint4*>(rows[min(origin + own_row(half), rows.stop - 1)]);
    FOR_EACH(k, COLUMNS / 32) {
      const uint4 upper = row[0][k * ROW_LANES + row_part()], lower = row[1][k * ROW_LANES + row_part()];
      put(2 * k, {upper.x, lower.x, upper.y, lower.y});
      put(2 * k + 1, {upper.z, lower.z, upper.w, lower.w});
    }
  }

  // Sixteen columns as `mma` takes them: the words belong to the two halves in turn.
  DEVICE uint4 get(int k) const { return k < HELD / 16 ? held[k] : parked[(k - HELD / 16) * THREADS]; }
  DEVICE void put(int k, uint4 words) { (k < HELD / 16 ? held[k] : parked[(k - HELD / 16) * THREADS]) = words; }

  DEVICE float dot(int half, const OwnRows<T, SIZE>& other) const {
    float sum = 0;
    FOR_EACH(k, COLUMNS / 16) {
      const uint4 a = get(k), b = other.get(k);
      Pack<float, 4> ours, theirs;
      unpack<T>(half ? uint2{a.y, a.w} : uint2{a.x, a.z}, ours.values);
      unpack<T>(half ? uint2{b.y, b.w} : uint2{b.x, b.z}, theirs.values);
      sum = add_dot(sum, ours, theirs);
    }
    return lanes_sum<ROW_LANES>(sum);
  }
};

// Where registers hold only SLICE of a warp's columns of a result, each slice has a block of its own along y.
template <int SIZE, int SLICE> DEVICE int slice_start() {
  static_assert(SLICE == SIZE || SLICE % (8 * RUN<SIZE>) == 0);
  return Team<SIZE>::first_column() + (SLICE < Team<SIZE>::COLUMNS ? blockIdx.y * SLICE : 0);
}

// 16 x COLUMNS floats across a warp, as `mma` leaves them.
template <class T, int COLUMNS> struct Fragment {
  static constexpr int CELLS = COLUMNS / ROW_LANES;
  float cells[2][CELLS] = {};

  static DEVICE int column(int cell) { return cell / 2 * 8 + row_part() * 2 + cell % 2; }

  DEVICE void scale(int half, float factor) { FOR_EACH(i, CELLS) cells[half][i] *= factor; }

  // Adds the dot product of each of the warp's own rows with each row of `other`, over the warp's own columns.
  template <int SIZE, int HELD> DEVICE void add_dots(const OwnRows<T, SIZE, HELD>& own, Tile<COLUMNS, SIZE> other) {
    other.start += Team<SIZE>::first_column() * sizeof(T);
    FOR_EACH(k, Team<SIZE>::COLUMNS / 32) {
      const uint4 even = own.get(2 * k), odd = own.get(2 * k + 1);
      FOR_EACH(n, COLUMNS / 8) {
        const uint4 b = *other.at(other.for_dots, 8 * n, k * ROW_LANES);
        add_product(n, {even.x, even.y, even.z, even.w}, b.x, b.y);
        add_product(n, {odd.x, odd.y, odd.z, odd.w}, b.z, b.w);
      }
    }
  }

  // Makes whole the dot products of which each part of a head has its share. They meet in shared memory from byte
  // `meeting`, which is free again after the next barrier. Every part adds the same pairs, and so gets the same bits.
  template <int SIZE> DEVICE void join_parts(Team<SIZE> team, u32 meeting) {
    if constexpr (Team<SIZE>::PARTS > 1) {
      const auto share = [&](int distance, int n) -> float4& {
        return shared_at<float4>(meeting)[n * team.THREADS + (threadIdx.x ^ distance * team.PART_THREADS)];
      };
      FOR_EACH(n, COLUMNS / 8) share(0, n) = {cells[0][2 * n], cells[0][2 * n + 1], cells[1][2 * n], cells[1][2 * n + 1]};
      __syncthreads();
      FOR_EACH(n, COLUMNS / 8) {
        const float4 a = share(1, n), b = share(2, n), c = share(3, n);
        cells[0][2 * n] = (cells[0][2 * n] + a.x) + (b.x + c.x);
        cells[0][2 * n + 1] = (cells[0][2 * n + 1] + a.y) + (b.y + c.y);
        cells[1][2 * n] = (cells[1][2 * n] + a.z) + (b.z + c.z);
        cells[1][2 * n + 1] = (cells[1][2 * n + 1] + a.w) + (b.w + c.w);
      }
    }
  }

  // Adds `weights` times the block's slice of `other`. The weights go from one product's output to the next's input
  // in registers.
  template <int ROWS, int SIZE> DEVICE void add_mix(const Fragment<T, ROWS>& weights, Tile<ROWS, SIZE> other) {
    other.start += slice_start<SIZE, COLUMNS>() * sizeof(T);
    FOR_EACH(k, ROWS / 16) {
      u32 a[4], b[4];
      FOR_EACH(i, 4) a[i] = weights.pair(i % 2, 2 * k + i / 2);
      FOR_EACH(n, COLUMNS / 16) {
        ptx::load_transposed(b, other.at(other.for_mix, 16 * k, 2 * n));
        add_product(2 * n, a, b[0], b[1]);
        add_product(2 * n + 1, a, b[2], b[3]);
      }
    }
  }

  DEVICE u32 pair(int half, int chunk) const {
    return ptx::round_pair<T>(cells[half][2 * chunk], cells[half][2 * chunk + 1]);
  }

  // Rounds and stores the rows that lie in the sequence. They pass through the warp's own part of shared memory,
  // which the streamed tiles must have left, so that the stores are 16 bytes wide.
  DEVICE void write(Rows<T> rows, int first) const {
    constexpr int ROW_CHUNKS = COLUMNS / 8;
    FOR_EACH(half, 2) FOR_EACH(chunk, ROW_CHUNKS) {
      shared_at<u32>(byte_of<COLUMNS>(own_row(half), chunk))[row_part()] = pair(half, chunk);
    }
    __syncwarp();
    FOR_EACH(turn, WARP_ROWS * ROW_CHUNKS / WARP) {
      const u32 index = turn * WARP + lane_index();
      const int row = warp_index() * WARP_ROWS + index / ROW_CHUNKS, chunk = index % ROW_CHUNKS;
      if (first + row >= rows.stop) continue;
      reinterpret_cast<uint4*>(rows[first + row])[chunk] = *shared_at<uint4>(byte_of<COLUMNS>(row, chunk));
    }
    __syncwarp();  // the next call writes the same cells
  }

  DEVICE void write_floats(Rows<float> rows, int first) const {
    FOR_EACH(half, 2) {
      if (first + own_row(half) >= rows.stop) continue;
      float* row = rows[first + own_row(half)];
      FOR_EACH(i, CELLS / 2) *reinterpret_cast<float2*>(row + column(2 * i)) = {cells[half][2 * i], cells[half][2 * i + 1]};
    }
  }

 private:
  // Into the eight columns from `8 * n` on.
  DEVICE void add_product(int n, const u32 (&a)[4], u32 b0, u32 b1) {
    ptx::mma<T>(cells[0][2 * n], cells[0][2 * n + 1], cells[1][2 * n], cells[1][2 * n + 1], a, b0, b1);
  }
};

// What each of a thread's two rows sees of the other side: from `begin` up to `end`. Neither falls from row to row.
template <int COLUMNS> struct Visible {
  int begin[2], end[2];

  // Whether the warp has any work in a tile that starts at `first`.
  DEVICE bool to_warp(int first) const { return __any_sync(ALL_LANES, first + COLUMNS > begin[0] && first < end[1]); }

  // Masks the cells that are not seen, of a tile that starts at `first`. Most tiles have none.
  template <class T> DEVICE void hide(Fragment<T, COLUMNS>& tile, int first) const {
    if (first >= begin[1] && first + COLUMNS <= end[0]) return;
    FOR_EACH(half, 2) FOR_EACH(i, tile.CELLS) {
      const int other = first + tile.column(i);
      if (other < begin[half] || other >= end[half]) tile.cells[half][i] = masked<float>();
    }
  }
};
