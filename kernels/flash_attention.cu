// Attention on tensor cores, for 16-bit T and a head SIZE that is a multiple of 32.
//
//   P = softmax(scale * Q K^T) over the keys within `Reach`      out = P V      lse = log-sum-exp of the scores
//   dS = P * (dout V^T - delta), with delta = sum(dout * out)    dQ = scale * dS K
//   dV = P^T dout                                                dK = scale * dS^T Q
//
// A form that DROPS has P * mask for P in `out` and dV, and dout V^T * mask in dS. Each pass makes the mask again,
// and leaves the mask's scale to the end.
// `qkv` and `dqkv` are [batch, length, heads.width()], `out` and `dout` [batch, length, heads.out_width()], and
// `lse` and `summaries` [batch, query head, length]. All are overwritten, and must be 16-byte aligned.
// A block owns 64 rows of one head, and the other side streams past in tiles of STEP rows, one a turn; tiles that no
// own row can see are never fetched. The backward is two passes, one owning queries and one owning keys, so each
// output has a single writer and no atomic is needed. Registers hold the first HELD columns of the own rows, and SLICE
// columns of the result. At a SIZE of 512 a block owns 32 rows, and four warps share the columns of each: see `Team`.
// The launcher has the table of these sizes, and docs/internals/attention.md the design.
#include "common/heads.cuh"
#include "common/random.cuh"
#include "common/tiles.cuh"

// What the backward needs to know of a query's whole row of scores.
struct alignas(8) Summary {
  float offset, delta;  // the offset is -lse, in powers of two, and delta is divided by the mask's scale

  DEVICE float probability(float score, float scale) const { return ptx::exp2_approx(fma(score, scale * LOG2_E, offset)); }
};

// Each sequence has some `owners`, and each of those a block for every `Team::ROWS` tokens. A card starts blocks in the
// order of the grid, so the longest come first and the short ones fill the gaps at the end. That order holds within
// bands of owners, so that blocks which stream the same rows still run together. Counting from the end makes the last band full.
struct Place {
  static constexpr u32 BAND_BLOCKS = 512;
  Heads heads;
  int length, sequence, owner;
  int start, stop, first, last;  // of the sequence, and the block's rows. Tokens are numbered through the whole batch.
  int origin;

  template <int SIZE>
  DEVICE Place(Team<SIZE> team, Heads heads, int length, int owners, bool last_is_longest) : heads(heads), length(length) {
    const u32 tiles = (length + team.ROWS - 1) / team.ROWS, band = max(BAND_BLOCKS / tiles, 1u);
    const u32 from_end = gridDim.x - 1 - blockIdx.x, in_band = from_end % (band * tiles);
    const u32 remaining = (gridDim.x - from_end + in_band) / tiles, members = min(band, remaining);
    const u32 index = remaining - 1 - in_band % members, shorter = in_band / members;
    sequence = index / owners;
    owner = index % owners;
    start = sequence * length;
    stop = start + length;
    first = start + (last_is_longest ? shorter : tiles - 1 - shorter) * team.ROWS;
    last = first + team.ROWS - 1;
    origin = team.origin(first);
  }

  DEVICE int row(int half) const { return origin + own_row(half); }
  DEVICE int clamped(int token) const { return min(token, stop - 1); }
  DEVICE i64 statistic(int head, int token) const { return i64(sequence * heads.query + head) * length + (token - start); }
  template <class T> DEVICE Rows<T> in_qkv(T* qkv, int column) const { return {qkv + column, heads.width(), stop}; }
  template <class T> DEVICE Rows<T> in_out(T* out, int column) const { return {out + column, heads.out_width(), stop}; }
};

// Calls `use(half, i, kept)` for each cell of a tile of one `head` that starts at token `tile` of the other side.
template <int STEP, bool OWNS_QUERIES, bool DROPS, class Use>
DEVICE void for_each_cell(const AttentionMask<float, DROPS>& mask, const Place& place, int head, int tile, Use use) {
  if constexpr (DROPS) {
    const u32 matrix = place.sequence * place.heads.query + head;
    const u32 own = mask.pair_of(place.row(0) - place.start), other = u32(tile - place.start) / 2 + 2 * row_part();
    const u64 first = OWNS_QUERIES ? mask.state(matrix, own, other) : mask.state(matrix, other, own);
    const u64 stride = OWNS_QUERIES ? GAMMA : GAMMA * mask.side;
    FOR_EACH(sixteen, STEP / 16) FOR_EACH(odd, 2) {
      if (!OWNS_QUERIES && __CUDA_ARCH__ < 800) __syncwarp();  // or ptxas makes all the words first, and spills
      const u64 word = mix(first + (8 * sixteen + odd) * stride);
      FOR_EACH(half, 2) FOR_EACH(eight, 2) {
        use(half, 4 * sixteen + 2 * eight + odd, OWNS_QUERIES ? mask.keeps(word, half, eight) : mask.keeps(word, eight, half));
      }
    }
  } else {
    FOR_EACH(half, 2) FOR_EACH(i, STEP / ROW_LANES) use(half, i, true);
  }
}

// The tiles of the other side that a block's rows see any of. They lie at multiples of STEP in their sequence.
template <int STEP> struct Stream {
  int first, tiles;
  Visible<STEP> visible;

  DEVICE Stream(const Place& place, Reach reach) {
    const auto seen_by = [&](int row) { return reach.of(place.clamped(row), place.clamped(row) - place.start); };
    const int begin = seen_by(place.first).begin / STEP * STEP;
    first = place.start + begin;
    tiles = (seen_by(place.last).end - begin + STEP - 1) / STEP;
    FOR_EACH(half, 2) {
      const Span seen = seen_by(place.row(half));
      visible.begin[half] = place.start + seen.begin;
      visible.end[half] = place.start + seen.end;
    }
  }

  DEVICE int tile(int index) const { return first + index * STEP; }

  // Warps that share rows meet at a barrier, so none of their block may pass a tile by.
  template <int SIZE> DEVICE bool has_work(Team<SIZE> team, int tile) const { return team.PARTS > 1 || visible.to_warp(tile); }
};

// A block that owns queries of the head `owner`. Keys and values stream past.
template <int SIZE, int STEP> struct QueryBlock : Place {
  static constexpr Team<SIZE> team{};
  Stream<STEP> keys;
  int column, key_column;
  TilePairs<STEP, SIZE> kv;

  DEVICE QueryBlock(Heads heads, Reach reach, int length)
      : Place(team, heads, length, heads.query, true), keys(*this, reach) {
    column = owner * SIZE;
    key_column = heads.key_column(owner / heads.group());
  }

  template <class T> DEVICE void fetch(int turn, const T* qkv) const {
    if (turn >= keys.tiles) return;
    kv.first(turn).fetch(in_qkv(qkv, key_column), keys.tile(turn));
    kv.second(turn).fetch(in_qkv(qkv + heads.kv_width(), key_column), keys.tile(turn));
  }

  template <class Value> DEVICE void write_statistic(Value* target, int half, Value value) const {
    if (row(half) < stop && row_part() == 0 && team.part() == 0 && blockIdx.y == 0) {
      target[statistic(owner, row(half))] = value;
    }
  }
};

// A block that owns keys and their values. Each tile of queries streams past once for every head of the group, with
// its `dout` and its summaries. That list is cut into `splits` runs of equal length, and the block has one of them.
template <int SIZE, int STEP> struct KeyBlock : Place {
  struct Queries { int tile, head; };  // the head counts within the group

  static constexpr int BYTES = TilePairs<STEP, SIZE>::BYTES + 2 * STEP * sizeof(Summary);  // of shared memory
  static constexpr Team<SIZE> team{};
  Stream<STEP> stream;
  int kv_head, turns;
  Queries opening;
  TilePairs<STEP, SIZE> q_dout;

  DEVICE KeyBlock(Heads heads, Reach reach, int length, int splits)
      : Place(team, heads, length, heads.kv * splits, false), stream(*this, reach.mirrored()) {
    kv_head = owner / splits;
    const int listed = stream.tiles * heads.group(), each = (listed + splits - 1) / splits, before = owner % splits * each;
    turns = min(each, listed - before);
    opening = {stream.tile(before / heads.group()), before % heads.group()};
  }

  DEVICE int key_column() const { return heads.key_column(kv_head); }
  DEVICE int value_column() const { return key_column() + heads.kv_width(); }

  DEVICE Queries after(Queries queries) const {
    return queries.head + 1 == heads.group() ? Queries{queries.tile + STEP, 0} : Queries{queries.tile, queries.head + 1};
  }

  DEVICE Summary* summaries(u32 turn) const { return shared_at<Summary>(q_dout.BYTES) + turn % 2 * STEP; }

  template <class T> DEVICE void fetch(int turn, Queries queries, const T* qkv, const T* dout, const Summary* all) const {
    if (turn >= turns) return;
    const int head = kv_head * heads.group() + queries.head, query = queries.tile + threadIdx.x;
    q_dout.first(turn).fetch(in_qkv(qkv, head * SIZE), queries.tile);
    q_dout.second(turn).fetch(in_out(dout, head * SIZE), queries.tile);
    if (threadIdx.x < STEP) ptx::copy_async(summaries(turn) + threadIdx.x, all + statistic(head, query), query < stop);
  }
};

template <int SIZE> constexpr int RESIDENT = 2 * TILE_THREADS / Team<SIZE>::THREADS;  // blocks: eight warps in all

template <class T, int SIZE, int STEP, int HELD, int SLICE, bool DROPS>
__global__ void __launch_bounds__(Team<SIZE>::THREADS, SIZE == 64 ? 3 : RESIDENT<SIZE>)  // left to itself, sm_90 just misses a third block
flash_forward(const T* qkv, const int* starts, const int* ends, T* out, float* lse, int length, int query_heads,
              int kv_heads, int behind, int ahead, float scale, const Cursor* cursor, u64 stream, u64 offset) {
  const QueryBlock<SIZE, STEP> block({query_heads, kv_heads, SIZE}, {starts, ends, behind, ahead}, length);
  const OwnRows<T, SIZE, HELD> q(block.in_qkv(qkv, block.column), block.origin, block.kv.BYTES);
  block.fetch(0, qkv);
  finish_turn();

  const AttentionMask<float, DROPS> mask(cursor, stream, offset, length);
  Fragment<T, SLICE> mixed;
  OnlineSoftmax<T, ROW_LANES> softmax[2] = {{scale}, {scale}};
  for (int turn = 0; turn < block.keys.tiles; ++turn) {
    block.fetch(turn + 1, qkv);
    if (block.keys.has_work(block.team, block.keys.tile(turn))) {
      Fragment<T, STEP> p;
      p.add_dots(q, block.kv.first(turn));
      p.join_parts(block.team, block.kv.BYTES + q.PARKED_BYTES);
      block.keys.visible.hide(p, block.keys.tile(turn));
      FOR_EACH(half, 2) mixed.scale(half, softmax[half].step(p.cells[half]));
      for_each_cell<STEP, true>(mask, block, block.owner, block.keys.tile(turn), [&](int half, int i, bool kept) {
        if (!kept) p.cells[half][i] = 0;
      });
      mixed.add_mix(p, block.kv.second(turn));
    }
    finish_turn();
  }

  FOR_EACH(half, 2) {
    mixed.scale(half, softmax[half].reciprocal() * mask.scale);
    block.write_statistic(lse, half, softmax[half].log_sum_exp());
  }
  mixed.write(block.in_out(out, block.column + slice_start<SIZE, SLICE>()), block.origin);
}

// Writes dQ, and the `summaries` for the pass that follows.
template <class T, int SIZE, int STEP, int HELD, int SLICE, bool DROPS>
__global__ void __launch_bounds__(Team<SIZE>::THREADS, RESIDENT<SIZE>)
flash_backward_queries(const T* dout, const T* qkv, const T* out, const float* lse, const int* starts, const int* ends,
                       T* dqkv, Summary* summaries, int length, int query_heads, int kv_heads, int behind, int ahead,
                       float scale, const Cursor* cursor, u64 stream, u64 offset) {
  const QueryBlock<SIZE, STEP> block({query_heads, kv_heads, SIZE}, {starts, ends, behind, ahead}, length);
  const OwnRows<T, SIZE, HELD> q(block.in_qkv(qkv, block.column), block.origin, block.kv.BYTES);
  const OwnRows<T, SIZE, HELD> upstream(block.in_out(dout, block.column), block.origin, block.kv.BYTES + q.PARKED_BYTES);
  const OwnRows<T, SIZE> mixed(block.in_out(out, block.column), block.origin);
  block.fetch(0, qkv);

  const AttentionMask<float, DROPS> mask(cursor, stream, offset, length);
  const u32 meeting = block.kv.BYTES + 2 * q.PARKED_BYTES;
  Fragment<T, 8> delta;
  FOR_EACH(half, 2) delta.cells[half][0] = upstream.dot(half, mixed);
  delta.join_parts(block.team, meeting);
  Summary own[2];
  FOR_EACH(half, 2) {
    own[half] = {offset_below(lse[block.statistic(block.owner, block.clamped(block.row(half)))]) * LOG2_E,
                 delta.cells[half][0] / mask.scale};
    block.write_statistic(summaries, half, own[half]);
  }
  finish_turn();

  Fragment<T, SLICE> dq;
  for (int turn = 0; turn < block.keys.tiles; ++turn) {
    block.fetch(turn + 1, qkv);
    if (block.keys.has_work(block.team, block.keys.tile(turn))) {
      Fragment<T, STEP> p, ds;
      p.add_dots(q, block.kv.first(turn));
      p.join_parts(block.team, meeting);
      block.keys.visible.hide(p, block.keys.tile(turn));
      ds.add_dots(upstream, block.kv.second(turn));
      if (block.team.PARTS > 1) __syncthreads();  // a second meeting place would not fit
      ds.join_parts(block.team, meeting);
      for_each_cell<STEP, true>(mask, block, block.owner, block.keys.tile(turn), [&](int half, int i, bool kept) {
        const float dp = kept ? ds.cells[half][i] : 0;
        ds.cells[half][i] = own[half].probability(p.cells[half][i], scale) * (dp - own[half].delta);
      });
      dq.add_mix(ds, block.kv.first(turn));
    }
    finish_turn();
  }

  FOR_EACH(half, 2) dq.scale(half, scale * mask.scale);
  dq.write(block.in_qkv(dqkv, block.column + slice_start<SIZE, SLICE>()), block.origin);
}

// Writes dK and dV. The scores are computed transposed, with a row for each key. With more than one split, it writes
// float `shares` [batch, length, split, 2 * heads.kv_width()] for `flash_add_shares` instead.
template <class T, int SIZE, int STEP, int HELD, int SLICE, bool DROPS>
__global__ void __launch_bounds__(Team<SIZE>::THREADS, RESIDENT<SIZE>)
flash_backward_keys(const T* dout, const T* qkv, const Summary* summaries, const int* starts, const int* ends, T* dqkv,
                    float* shares, int splits, int length, int query_heads, int kv_heads, int behind, int ahead,
                    float scale, const Cursor* cursor, u64 stream, u64 offset) {
  const KeyBlock<SIZE, STEP> block({query_heads, kv_heads, SIZE}, {starts, ends, behind, ahead}, length, splits);
  const OwnRows<T, SIZE, HELD> k(block.in_qkv(qkv, block.key_column()), block.origin, block.BYTES);
  const OwnRows<T, SIZE, HELD> v(block.in_qkv(qkv, block.value_column()), block.origin, block.BYTES + k.PARKED_BYTES);
  auto queries = block.opening;
  block.fetch(0, queries, qkv, dout, summaries);
  finish_turn();

  const u32 meeting = block.BYTES + 2 * k.PARKED_BYTES;
  Fragment<T, SLICE> dk, dv;
  for (int turn = 0; turn < block.turns; ++turn, queries = block.after(queries)) {
    block.fetch(turn + 1, block.after(queries), qkv, dout, summaries);
    if (block.stream.has_work(block.team, queries.tile)) {
      Fragment<T, STEP> p, ds;
      p.add_dots(k, block.q_dout.first(turn));
      p.join_parts(block.team, meeting);
      block.stream.visible.hide(p, queries.tile);
      ds.add_dots(v, block.q_dout.second(turn));
      if (block.team.PARTS > 1) __syncthreads();  // a second meeting place would not fit
      ds.join_parts(block.team, meeting);
      const AttentionMask<float, DROPS> mask(cursor, stream, offset, length);  // held between turns, it would spill
      const int head = block.kv_head * block.heads.group() + queries.head;
      for_each_cell<STEP, false>(mask, block, head, queries.tile, [&](int half, int i, bool kept) {
        const Summary query = block.summaries(turn)[p.column(i)];
        const float probability = query.probability(p.cells[half][i], scale), dp = ds.cells[half][i];
        p.cells[half][i] = kept ? probability : 0;
        // The first way saves an instruction, but holds registers that larger heads lack.
        ds.cells[half][i] = DROPS && SIZE <= 64 ? fma(p.cells[half][i], dp, probability * -query.delta)
                                                : probability * ((kept ? dp : 0) - query.delta);
      });
      dv.add_mix(p, block.q_dout.second(turn));
      if (SIZE > 64) __syncwarp();  // or ptxas starts the next product's loads so early that it spills
      dk.add_mix(ds, block.q_dout.first(turn));
    }
    finish_turn();
  }

  const float kept_scale = DROPS ? cursor->float_scale : 1;
  FOR_EACH(half, 2) dk.scale(half, scale * kept_scale);
  FOR_EACH(half, 2) dv.scale(half, kept_scale);
  const int slice = slice_start<SIZE, SLICE>();
  if (splits == 1) {
    dk.write(block.in_qkv(dqkv, block.key_column() + slice), block.origin);
    dv.write(block.in_qkv(dqkv, block.value_column() + slice), block.origin);
  } else {
    const int width = block.heads.kv_width(), column = block.owner % splits * 2 * width + block.kv_head * SIZE + slice;
    dk.write_floats({shares + column, splits * 2 * width, block.stop}, block.origin);
    dv.write_floats({shares + column + width, splits * 2 * width, block.stop}, block.origin);
  }
}

// Adds each token's shares in order, into the last `width` columns of its row of `dqkv`. A thread has one pack.
template <class T> __global__ void flash_add_shares(const float* shares, T* dqkv, int splits, int width, int stride) {
  constexpr int N = PACK<float>;
  const RowPack<N> at(width);
  if (at.left <= 0) return;
  Pack<float, N> total = {};
  for (int split = 0; split < splits; ++split) {
    const auto share = load<N>(shares + (at.row * splits + split) * width + at.column, at.left);
    FOR_EACH(i, N) total[i] += share[i];
  }
  store(dqkv + at.row * stride + (stride - width) + at.column, at.left, total);
}
