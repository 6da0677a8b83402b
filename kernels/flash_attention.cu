// Causal attention on tensor cores, for 16-bit T and a head SIZE of 32, 64 or 128.
//
//   P = softmax(scale * Q K^T) over the keys starts[t] .. t      out = P V      lse = log-sum-exp of the scores
//   dS = P * (dout V^T - delta), with delta = sum(dout * out)    dQ = scale * dS K
//   dV = P^T dout                                                dK = scale * dS^T Q
//
// `qkv` and `dqkv` are [batch, length, heads.width()], `out` and `dout` [batch, length, heads.out_width()], and
// `lse` and `delta` [batch, query head, length]. All are overwritten, and must be 16-byte aligned.
// A block owns 64 rows of one head, and the other side streams past in tiles of STEP rows; tiles that no own
// row can see are never fetched. The backward is two passes, one owning queries and one owning keys, so each
// output has a single writer and no atomic is needed.
#include "common/heads.cuh"
#include "common/softmax.cuh"
#include "common/tiles.cuh"

// A block that owns queries. The last queries see the most keys, so their blocks go first.
template <class T, int SIZE, int STEP> struct QueryBlock {
  using Scores = Fragment<T, STEP>;
  Heads heads;
  int length, head, first, first_key, turns;
  i64 token, statistic;  // of the sequence's start: its row in `qkv`, and its index in `lse`
  int start[2];
  const T* keys;

  DEVICE QueryBlock(const T* qkv, const int* starts, Heads heads, int length) : heads(heads), length(length) {
    const int tiles = (length + OWN_ROWS - 1) / OWN_ROWS, sequence_head = blockIdx.x / tiles;
    head = sequence_head % heads.query;
    first = (tiles - 1 - blockIdx.x % tiles) * OWN_ROWS;
    token = i64(sequence_head / heads.query) * length;
    statistic = i64(sequence_head) * length;
    first_key = starts[token + first] / STEP * STEP;
    turns = (min(first + OWN_ROWS, length) - first_key + STEP - 1) / STEP;
    FOR_EACH(half, 2) start[half] = starts[token + min(query(half), length - 1)];
    keys = qkv + token * heads.width() + heads.key_column(head / heads.group());
  }

  DEVICE int query(int half) const { return first + Scores::row(half); }
  DEVICE i64 qkv_offset() const { return token * heads.width() + head * SIZE; }
  DEVICE i64 out_offset() const { return token * heads.out_width() + head * SIZE; }

  DEVICE void fetch(TilePairs<STEP, SIZE> tiles, int turn) const {
    if (turn >= turns) return;
    tiles.first(turn).fetch(keys, heads.width(), first_key + turn * STEP, length);
    tiles.second(turn).fetch(keys + heads.kv_width(), heads.width(), first_key + turn * STEP, length);
  }

  DEVICE bool warp_sees(int turn) const { return first_key + turn * STEP < first + (warp_index() + 1) * WARP_ROWS; }

  template <bool HELD>
  DEVICE Scores scores(const OwnRows<SIZE, HELD>& q, Tile<STEP, SIZE> k, int turn, float scale) const {
    const int tile = first_key + turn * STEP;
    Scores s;
    s.add_dots(q, k);
    FOR_EACH(half, 2) s.scale(half, scale);
    if (tile + STEP - 1 > query(0) || tile < start[1]) {
      FOR_EACH(half, 2) FOR_EACH(i, s.CELLS) {
        const int key = tile + s.column(i);
        if (key > query(half) || key < start[half]) s.cells[half][i] = masked<float>();
      }
    }
    return s;
  }
};

template <class T, int SIZE, int STEP>
__global__ void __launch_bounds__(TILE_THREADS)
flash_forward(const T* qkv, const int* starts, T* out, float* lse, int length, int query_heads, int kv_heads,
              float scale) {
  const Heads heads{query_heads, kv_heads, SIZE};
  const QueryBlock<T, SIZE, STEP> block(qkv, starts, heads, length);
  const Tile<OWN_ROWS, SIZE> q_tile{dynamic_shared()};
  const TilePairs<STEP, SIZE> kv{q_tile.chunks + q_tile.CHUNKS};
  q_tile.fetch(qkv + block.qkv_offset(), heads.width(), block.first, length);
  block.fetch(kv, 0);
  finish_turn();

  const OwnRows<SIZE, true> q(q_tile);
  Fragment<T, SIZE> mixed;
  OnlineSoftmax<T, mixed.LANES> softmax[2];
  for (int turn = 0; turn < block.turns; ++turn) {
    block.fetch(kv, turn + 1);
    if (block.warp_sees(turn)) {
      auto p = block.scores(q, kv.first(turn), turn, scale);
      FOR_EACH(half, 2) mixed.scale(half, softmax[half].step(p.cells[half]));
      mixed.add_mix(p, kv.second(turn));
    }
    finish_turn();
  }

  FOR_EACH(half, 2) {
    mixed.scale(half, softmax[half].reciprocal());
    if (block.query(half) < length && lane_index() % mixed.LANES == 0) {
      lse[block.statistic + block.query(half)] = softmax[half].log_sum_exp();
    }
  }
  mixed.write(q_tile, out + block.out_offset(), heads.out_width(), block.first, length);
}

// Writes dQ, and `delta` for the pass that follows.
template <class T, int SIZE, int STEP>
__global__ void __launch_bounds__(TILE_THREADS)
flash_backward_queries(const T* dout, const T* qkv, const T* out, const float* lse, const int* starts, T* dqkv,
                       float* delta, int length, int query_heads, int kv_heads, float scale) {
  const Heads heads{query_heads, kv_heads, SIZE};
  const QueryBlock<T, SIZE, STEP> block(qkv, starts, heads, length);
  const Tile<OWN_ROWS, SIZE> q_tile{dynamic_shared()}, dout_tile{q_tile.chunks + q_tile.CHUNKS};
  const TilePairs<STEP, SIZE> kv{dout_tile.chunks + dout_tile.CHUNKS};
  q_tile.fetch(qkv + block.qkv_offset(), heads.width(), block.first, length);
  dout_tile.fetch(dout + block.out_offset(), heads.out_width(), block.first, length);
  block.fetch(kv, 0);

  Fragment<T, SIZE> dq;
  float row_lse[2], row_delta[2];
  FOR_EACH(half, 2) {
    const int query = min(block.query(half), length - 1), part = lane_index() % dq.LANES;
    const i64 row = block.out_offset() + i64(query) * heads.out_width();
    float sum = 0;
    FOR_EACH(i, SIZE / 8 / dq.LANES) {
      const i64 at = row + (i * dq.LANES + part) * 8;
      sum = add_dot(sum, load<8>(dout + at, 8), load<8>(out + at, 8));
    }
    row_delta[half] = lanes_sum<dq.LANES>(sum);
    row_lse[half] = lse[block.statistic + query];
    if (block.query(half) < length && part == 0) delta[block.statistic + query] = row_delta[half];
  }
  finish_turn();

  const OwnRows<SIZE, SIZE <= 64> q(q_tile), upstream(dout_tile);
  for (int turn = 0; turn < block.turns; ++turn) {
    block.fetch(kv, turn + 1);
    if (block.warp_sees(turn)) {
      const auto s = block.scores(q, kv.first(turn), turn, scale);
      Fragment<T, STEP> ds;
      ds.add_dots(upstream, kv.second(turn));
      FOR_EACH(half, 2) FOR_EACH(i, ds.CELLS) {
        ds.cells[half][i] = exp_below<T>(s.cells[half][i], row_lse[half]) * (ds.cells[half][i] - row_delta[half]);
      }
      dq.add_mix(ds, kv.first(turn));
    }
    finish_turn();
  }

  FOR_EACH(half, 2) dq.scale(half, scale);
  dq.write(q_tile, dqkv + block.qkv_offset(), heads.width(), block.first, length);
}

// Writes dK and dV. The scores are computed transposed, with a row for each key.
// When there are too few blocks to fill a card, the query heads of a group are dealt out over `splits` blocks,
// which write float `shares` [batch, length, split, 2 * heads.kv_width()] for `flash_add_shares` instead.
template <class T, int SIZE, int STEP>
__global__ void __launch_bounds__(TILE_THREADS)
flash_backward_keys(const T* dout, const T* qkv, const float* lse, const float* delta, const int* ends, T* dqkv,
                    float* shares, int splits, int length, int query_heads, int kv_heads, float scale) {
  const Heads heads{query_heads, kv_heads, SIZE};
  const int tiles = (length + OWN_ROWS - 1) / OWN_ROWS, first = blockIdx.x % tiles * OWN_ROWS;
  const int share = blockIdx.x / tiles % (kv_heads * splits), kv_head = share / splits;
  const int own_heads = heads.group() / splits;
  const i64 sequence = blockIdx.x / tiles / (kv_heads * splits), token = sequence * length;
  const i64 keys = token * heads.width() + heads.key_column(kv_head);
  const int query_tiles = max((ends[token + min(first + OWN_ROWS, length) - 1] - first + STEP - 1) / STEP, 1);
  const int turns = own_heads * query_tiles;

  const Tile<OWN_ROWS, SIZE> k_tile{dynamic_shared()}, v_tile{k_tile.chunks + k_tile.CHUNKS};
  const TilePairs<STEP, SIZE> q_dout{v_tile.chunks + v_tile.CHUNKS};
  const auto statistics = [&](int turn) {  // STEP of `lse`, then STEP of `delta`
    return reinterpret_cast<float*>(q_dout.chunks + q_dout.CHUNKS) + turn % 2 * 2 * STEP;
  };
  const auto fetch = [&](int turn) {
    if (turn >= turns) return;
    const int head = share * own_heads + turn / query_tiles, tile = first + turn % query_tiles * STEP;
    q_dout.first(turn).fetch(qkv + token * heads.width() + head * SIZE, heads.width(), tile, length);
    q_dout.second(turn).fetch(dout + token * heads.out_width() + head * SIZE, heads.out_width(), tile, length);
    if (threadIdx.x < STEP) {
      const int query = tile + threadIdx.x;
      const i64 at = (sequence * query_heads + head) * length + min(query, length - 1);
      ptx::copy_async(statistics(turn) + threadIdx.x, lse + at, query < length);
      ptx::copy_async(statistics(turn) + STEP + threadIdx.x, delta + at, query < length);
    }
  };
  k_tile.fetch(qkv + keys, heads.width(), first, length);
  v_tile.fetch(qkv + keys + heads.kv_width(), heads.width(), first, length);
  fetch(0);

  Fragment<T, SIZE> dk, dv;
  int key[2], end[2];
  FOR_EACH(half, 2) {
    key[half] = first + dk.row(half);
    end[half] = ends[token + min(key[half], length - 1)];
  }
  finish_turn();

  const OwnRows<SIZE, SIZE <= 64> k(k_tile), v(v_tile);
  for (int turn = 0; turn < turns; ++turn) {
    fetch(turn + 1);
    const int tile = first + turn % query_tiles * STEP;
    if (tile + STEP > first + warp_index() * WARP_ROWS) {
      Fragment<T, STEP> p, ds;
      p.add_dots(k, q_dout.first(turn));
      FOR_EACH(half, 2) p.scale(half, scale);
      if (tile < key[1] || tile + STEP > end[0]) {
        FOR_EACH(half, 2) FOR_EACH(i, p.CELLS) {
          const int query = tile + p.column(i);
          if (query < key[half] || query >= end[half]) p.cells[half][i] = masked<float>();
        }
      }
      ds.add_dots(v, q_dout.second(turn));
      FOR_EACH(i, p.CELLS) {
        const float query_lse = statistics(turn)[p.column(i)], query_delta = statistics(turn)[STEP + p.column(i)];
        FOR_EACH(half, 2) {
          p.cells[half][i] = exp_below<T>(p.cells[half][i], query_lse);
          ds.cells[half][i] = p.cells[half][i] * (ds.cells[half][i] - query_delta);
        }
      }
      dv.add_mix(p, q_dout.second(turn));
      dk.add_mix(ds, q_dout.first(turn));
    }
    finish_turn();
  }

  FOR_EACH(half, 2) dk.scale(half, scale);
  if (splits == 1) {
    dk.write(k_tile, dqkv + keys, heads.width(), first, length);
    dv.write(v_tile, dqkv + keys + heads.kv_width(), heads.width(), first, length);
    return;
  }
  FOR_EACH(half, 2) {
    if (key[half] >= length) continue;
    float* row = shares + ((token + key[half]) * splits + share % splits) * 2 * heads.kv_width() + kv_head * SIZE;
    FOR_EACH(pair, dk.CELLS / 2) {
      const int i = 2 * pair;
      *reinterpret_cast<float2*>(row + dk.column(i)) = {dk.cells[half][i], dk.cells[half][i + 1]};
      *reinterpret_cast<float2*>(row + heads.kv_width() + dv.column(i)) = {dv.cells[half][i], dv.cells[half][i + 1]};
    }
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
