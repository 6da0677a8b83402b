// The gated delta rule. Each value head has a state S [values, keys], which is zero where a document begins:
//
//   S *= exp(g)      u = beta * (v - S k)      S += u k'      o = S q
//
// k has length 1, and q length 1 / sqrt(key size). A chunk of C tokens, in rows, is solved at once. With G the running
// sum of g in it, and S as it comes in:
//
//   D[i,j] = exp(G[i] - G[j]) if j <= i in one document, else 0       e = D[last,:]
//   c[i]   = exp(G[i]) if i's document began before the chunk, else 0       through = c[last]
//   T = (I + beta * strictly_lower(K K'))^-1 * D       P = Q K' * D
//   U = T (beta * (V - c * K S'))       O = c * Q S' + P U       S <- through * S + (e * U)' K
//
// Backward makes S and U again. With dS as it comes from the next chunk:
//
//   X = T' (P' dO + e * K dS')      dV = beta * X      dS <- through * dS + (c * dO)' Q - (c * dV)' K
//   N = dO U' * D      M = -strictly_lower(dV U') * D
//   dQ = c * dO S + N K      read = -c * dV S + M K      written = N' Q + M' K      far = e * U dS
//   dK = read + written + far      dbeta_logit[i] = (1 - beta[i]) X[i].U[i]
//   dg[t] = sum over i >= t of (q.dq + k.read - k.written)[i] + sum over i < t of (k.far)[i] + through * S.dS
//
// Padding is a token with no q, k, beta or g, so bounds are only masks. A row of `qkv` is all the query heads, then the
// key heads, then the value heads. Neighbouring value heads share a key head. Every block has four warps.
//
//   kernel            a block has                        and makes
//   delta_prepare     a chunk of a key head              Q, K, and each value head's T, P and `Gates`
//   delta_scan        64 values of a head, 16 a warp     chunk after chunk, O or the traces; backward, dV and the traces
//   delta_gradients   a chunk of a key head              from the traces, dQ, dK and the gradients of the gates
//   delta_step        16 values of a head, 4 a warp      one token of decoding, with no chunk
//
// What the kernels hand on is in T, with zeros up to KEYS keys and whole chunks. S and dS are W, in a scan's registers.
// A trace has a row for each value: that of S and then that of U', or of dS and X'. So that long rows need no more
// of those than short ones, backward takes a `span` of chunks at a time, from chunk `from`, and hands S and dS on in W.
#include "common/strips.cuh"

constexpr int C = 32, KEYS = 128, WARPS = STRIP_WARPS, THREADS = WARPS * WARP;
constexpr int SCAN_VALUES = WARPS * STRIP_ROWS, TRACE = KEYS + C;
constexpr int LEAST_LOG_DECAY = -40;
constexpr double EPS = 1e-6;

struct Layout {
  int length, chunks, key_heads, heads, key_size, value_size, slices, from, span;

  DEVICE int group() const { return heads / key_heads; }
  DEVICE int width() const { return 2 * key_heads * key_size + out_width(); }
  DEVICE int out_width() const { return heads * value_size; }
  DEVICE int key_column(bool is_key, int key_head) const { return (is_key * key_heads + key_head) * key_size; }
  DEVICE int value_column(int head) const { return 2 * key_heads * key_size + head * value_size; }
};

#define LAYOUT_PARAMETERS \
  int length, int chunks, int key_heads, int heads, int key_size, int value_size, int slices, int from, int span
#define LAYOUT {length, chunks, key_heads, heads, key_size, value_size, slices, from, span}

// One chunk of the span in one row, and where its arrays lie.
struct Chunk : Layout {
  i64 index, in_span, token;
  int first, left;  // its first token's place in the row, and the tokens from there on

  DEVICE Chunk(Layout layout, u32 row, int chunk)
      : Layout(layout), index(row * chunks + from + chunk), in_span(row * span + chunk),
        token(row * length + (from + chunk) * C), first((from + chunk) * C), left(length - first) {}

  template <class T> DEVICE T* unit(T* units, int key_head, bool is_key) const {
    return units + ((index * key_heads + key_head) * 2 + is_key) * C * KEYS;
  }
  template <class T> DEVICE T* square(T* squares, int head, bool is_p) const {
    return squares + ((index * heads + head) * 2 + is_p) * C * C;
  }
  template <class T> DEVICE T* trace(T* traces, int head, int value) const {
    return traces + ((in_span * heads + head) * slices * SCAN_VALUES + value) * TRACE;
  }
};

// Of one value head in one chunk. `decays` is 1 where g has a gradient.
template <class W> struct alignas(16) Gates {
  W sum[C], document[C], beta[C], c[C], e[C], decays[C], factor[2][C];  // the factors normalise q and k

  DEVICE W through() const { return document[C - 1] == 0 ? exp(sum[C - 1]) : 0; }
  DEVICE W d(int i, int j) const { return j <= i && document[i] == document[j] ? exp(sum[i] - sum[j]) : 0; }

  DEVICE void fetch(const Gates* source) {
    if (threadIdx.x >= sizeof(Gates) / 16) return;
    uint4* target = reinterpret_cast<uint4*>(this) + threadIdx.x;
    ptx::copy_async(target, reinterpret_cast<const uint4*>(source) + threadIdx.x, true);
  }
};

// Over this lane and those before it or, BACKWARD, after it.
template <bool BACKWARD = false, class W> DEVICE W running_sum(W x) {
  FOR_EACH(level, 5) {
    const int other = lane_index() + (BACKWARD ? 1 << level : -(1 << level));
    const W theirs = __shfl_sync(ALL_LANES, x, other & (WARP - 1));
    if (u32(other) < WARP) x += theirs;
  }
  return x;
}

// Scales a query or a key that LANES lanes hold, and returns the factor.
template <int LANES, class W, int N> DEVICE W normalise(Pack<W, N>& x, bool is_key, int key_size) {
  const W factor = 1 / sqrt((lanes_sum<LANES>(add_dot(W(0), x, x)) + W(EPS)) * (is_key ? 1 : key_size));
  FOR_EACH(i, N) x[i] *= factor;
  return factor;
}

// Moves a thread's packs of a chunk's COLUMNS values between a tile and an array. Missing ones are zeros in the tile.
template <int COLUMNS, bool OUT, class T>
DEVICE void move_values(Tile<T> tile, T* array, int stride, int tokens, int values) {
  constexpr int N = PACK<T>;
  FOR_EACH(turn, C * COLUMNS / N / THREADS) {
    const int at = (turn * THREADS + threadIdx.x) * N, row = at / COLUMNS, column = at % COLUMNS;
    const int left = row < tokens ? values - column : 0;
    uint4& cell = reinterpret_cast<uint4&>(tile(row, column));
    Pack<Wide<T>, N> pack;
    if constexpr (OUT) {
      unpack<T>(cell, pack.values);
      store(array + row * stride + column, left, pack);
    } else {
      pack = load<N>(array + row * stride + column, left);
      cell = repack<T>(pack.values);
    }
  }
}

template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(THREADS, 2)
delta_prepare(const T* qkv, const W* beta_logit, const W* log_decay, const int* positions, const int* starts, T* units,
              T* squares, Gates<W>* all_gates, LAYOUT_PARAMETERS) {
  __shared__ Fetched<T, C, KEYS> rooms[2];
  __shared__ W factors[2][C], products[2][C][C + 1];
  const int key_head = blockIdx.x % key_heads, lane = lane_index();
  const Chunk at(LAYOUT, blockIdx.x / key_heads / span, blockIdx.x / key_heads % span);
  const auto is_present = [&](int t) { return t < at.left && starts[at.token + t] <= at.first + t; };

  // Sixteen lanes have a query or a key.
  for (int vector = threadIdx.x / 16; vector < 2 * C; vector += THREADS / 16) {
    const int t = vector % C, is_key = vector / C, column = lane % 16 * 8;
    const bool present = is_present(t);
    const T* source = qkv + (at.token + t) * at.width() + at.key_column(is_key, key_head);
    auto x = load<8>(source + column, present ? key_size - column : 0);
    const W factor = normalise<16>(x, is_key, key_size);
    if (column == 0) factors[is_key][t] = present ? factor : 0;
    store(at.unit(units, key_head, is_key) + t * KEYS + column, 8, x);
  }
  __syncthreads();
  const Tile<T> q = rooms[0].fetch(at.unit(units, key_head, false)), k = rooms[1].fetch(at.unit(units, key_head, true));
  finish_fetches();

  // A warp has half of the rows of Q K' or of K K'.
  const int top = warp_index() % 2 * STRIP_ROWS, of_keys = warp_index() / 2;
  Strip<T, C> dots;
#pragma unroll 1
  for (int key = 0; key < KEYS; key += 32) {
    dots.add_dots(Strip<T, 32>::of((of_keys ? k : q).from(top, key)), k.from(0, key));
  }
  FOR_EACH_CELL(half, i, dots) products[of_keys][top + strip_row(half)][strip_column(i)] = dots.cells[half][i];
  __syncthreads();

  // A warp has a value head. A lane has a token, and that token's column of T and of P.
  const bool present = is_present(lane), first = present && positions[at.token + lane] == 0;
  const int document = running_sum(int(first));
  for (int head = key_head * at.group() + warp_index(); head < (key_head + 1) * at.group(); head += WARPS) {
    const W beta = present ? sigmoid_for<W>(beta_logit[(at.token + lane) * heads + head]) : 0;
    const W g = present && !first ? log_decay[(at.token + lane) * heads + head] : 0;
    const W sum = running_sum(g < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : g);
    W inverse[C], d;
    FOR_EACH(i, C) {
      W taken = 0;
      FOR_EACH(j, i) taken = fma(products[1][i][j], inverse[j], taken);
      inverse[i] = (i == lane) - __shfl_sync(ALL_LANES, beta, i) * taken;
      const W later = __shfl_sync(ALL_LANES, sum, i);
      d = __shfl_sync(ALL_LANES, document, i) == document && lane <= i ? exp_for<T>(later - sum) : 0;
      at.square(squares, head, false)[i * C + lane] = narrow<T>(inverse[i] * d);
      at.square(squares, head, true)[i * C + lane] = narrow<T>(products[0][i][lane] * d);
    }
    Gates<W>& gates = all_gates[at.index * heads + head];
    gates.sum[lane] = sum;
    gates.document[lane] = document;
    gates.beta[lane] = beta;
    gates.c[lane] = present && document == 0 ? exp(sum) : 0;
    gates.e[lane] = present ? d : 0;
    gates.decays[lane] = present && !first && !(g < LEAST_LOG_DECAY);
    FOR_EACH(is_key, 2) gates.factor[is_key][lane] = factors[is_key][lane];
  }
}

// All is transposed here, so that a warp's values are the rows of every product, and it needs no other warp's.
// Forward, `in` is `qkv` and `out` the output. BACKWARD, `in` is the output's gradient and `out` that of `qkv`.
// The state comes from `entering`, or is zero, and goes to `leaving`. Any of those, `out` and `traces` may be null.
template <class T, bool BACKWARD, class W = Wide<T>>
__global__ void __launch_bounds__(THREADS, 2)
delta_scan(T* in, T* units, T* squares, const Gates<W>* all_gates, T* out, T* traces, W* entering, W* leaving,
           LAYOUT_PARAMETERS) {
  __shared__ Fetched<T, C, KEYS> unit_rooms[2];
  __shared__ Fetched<T, C, C> square_rooms[2];
  __shared__ SharedTile<T, C, SCAN_VALUES> value_room;
  __shared__ Gates<W> gates;
  const Layout layout LAYOUT;
  const int head = blockIdx.x / slices % heads, key_head = head / layout.group(), row = blockIdx.x / slices / heads;
  const int slice = blockIdx.x % slices * SCAN_VALUES, value = slice + warp_index() * STRIP_ROWS;
  const int of_qkv = layout.value_column(head) + slice, of_out = head * value_size + slice;
  const int in_width = BACKWARD ? layout.out_width() : layout.width(), in_column = BACKWARD ? of_out : of_qkv;
  const int out_width = BACKWARD ? layout.width() : layout.out_width(), out_column = BACKWARD ? of_qkv : of_out;
  const Tile<T> values = value_room.tile(), own_values = values.from(0, value - slice);

  Strip<T, KEYS> s;
  const i64 in_state = (i64(blockIdx.x / slices) * value_size + value) * key_size;
  if (entering) {
    entering += in_state;
    FOR_EACH_CELL(half, i, s) {
      const bool inside = value + strip_row(half) < value_size && strip_column(i) < key_size;
      if (inside) s.cells[half][i] = entering[strip_row(half) * key_size + strip_column(i)];
    }
  }

  for (int turn = 0; turn < span; ++turn) {
    const Chunk at(layout, row, BACKWARD ? span - 1 - turn : turn);
    const Tile<T> k = unit_rooms[1].fetch(at.unit(units, key_head, true));
    const Tile<T> t = square_rooms[0].fetch(at.square(squares, head, false));
    Tile<T> q = k, p = t;
    if (out) {
      q = unit_rooms[0].fetch(at.unit(units, key_head, false));
      p = square_rooms[1].fetch(at.square(squares, head, true));
    }
    gates.fetch(all_gates + at.index * heads + head);
    move_values<SCAN_VALUES, false>(values, in + at.token * in_width + in_column, in_width, at.left, value_size - slice);
    if (traces) s.write(at.trace(traces, head, value), TRACE);
    finish_fetches();

    auto given = Strip<T, C>::transposing(own_values);
    Strip<T, C> known, solved, result;
    known.add_dots(s, k);
    if constexpr (BACKWARD) {
      known = known.times_columns(gates.e);
      known.add_mix(given, p);
      solved.add_mix(known, t);
      result = solved.times_columns(gates.beta);
    } else {
      known = known.times_columns(gates.c);
      FOR_EACH_CELL(half, i, given) given.cells[half][i] -= known.cells[half][i];
      solved.add_dots(given.times_columns(gates.beta), t);
      if (out) {
        result.add_dots(s, q);
        result = result.times_columns(gates.c);
        result.add_dots(solved, p);
      }
    }
    if (traces) solved.write(at.trace(traces, head, value) + KEYS, TRACE);
    FOR_EACH_CELL(half, i, result) own_values(strip_column(i), strip_row(half)) = narrow<T>(result.cells[half][i]);

    s = s.times_rows(gates.through(), gates.through());
    if constexpr (BACKWARD) {
      s.add_mix(given.times_columns(gates.c), q);
      s.add_mix(result.times_rows(-1, -1).times_columns(gates.c), k);
    } else {
      s.add_mix(solved.times_columns(gates.e), k);
    }
    __syncthreads();
    if (!out) continue;
    move_values<SCAN_VALUES, true>(values, out + at.token * out_width + out_column, out_width, at.left, value_size - slice);
  }
  if (leaving) s.write(leaving + in_state, key_size, value_size - value, key_size);
}

// A warp has half of the tokens, and half of the columns of dQ, dK, N and M. The values come 32 at a time.
// dQ and dK sum over the value heads, so what one term adds to a dot product with q or k is found as a difference.
template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(THREADS, 2)
delta_gradients(T* dout, T* units, const Gates<W>* all_gates, T* traces, T* dtraces, T* dqkv, W* dbeta_logit, W* dlog_decay,
                LAYOUT_PARAMETERS) {
  constexpr int VALUES = 32;
  __shared__ Fetched<T, C, KEYS> unit_rooms[2];
  __shared__ Fetched<T, VALUES, TRACE> trace_rooms[2];
  __shared__ SharedTile<T, C, C> value_room, n_room, m_room;
  __shared__ Gates<W> gates;
  __shared__ W shares[2][2][C];  // two sums for each token, from each half of the columns
  const int key_head = blockIdx.x % key_heads, lane = lane_index();
  const Chunk at(LAYOUT, blockIdx.x / key_heads / span, blockIdx.x / key_heads % span);
  const int top = warp_index() % 2 * STRIP_ROWS, side = warp_index() / 2, key = side * KEYS / 2, other = side * C / 2;
  const Tile<T> q = unit_rooms[0].fetch(at.unit(units, key_head, false)).from(0, key);
  const Tile<T> k = unit_rooms[1].fetch(at.unit(units, key_head, true)).from(0, key);
  const Tile<T> own_q = q.from(top, 0), own_k = k.from(top, 0), n_tile = n_room.tile(), m_tile = m_room.tile();
  const int token[2] = {top + strip_row(0), top + strip_row(1)};
  const auto share = [&](int which, int half, W x) { shares[which][side][token[half]] = lanes_sum<4>(x); };
  const auto total = [&](int which, int t) { return shares[which][0][t] + shares[which][1][t]; };

  Strip<T, KEYS / 2> dq, dk;
  W before[2] = {};
  for (int head = key_head * at.group(); head < (key_head + 1) * at.group(); ++head) {
    Strip<T, C / 2> n, m;
    W dbeta[2] = {}, far[2] = {}, overlap = 0;
    for (int value = 0; value < value_size; value += VALUES) {
      __syncthreads();
      if (value == 0) gates.fetch(all_gates + at.index * heads + head);
      const Tile<T> s = trace_rooms[0].fetch(at.trace(traces, head, value)), u = s.from(0, KEYS);
      const Tile<T> ds = trace_rooms[1].fetch(at.trace(dtraces, head, value)), x = ds.from(0, KEYS);
      T* upstream = dout + at.token * at.out_width() + head * value_size + value;
      move_values<VALUES, false>(value_room.tile(), upstream, at.out_width(), at.left, value_size - value);
      finish_fetches();

      const W c[2] = {gates.c[token[0]], gates.c[token[1]]};
      const auto own_do = Strip<T, VALUES>::of(value_room.tile().from(top, 0));
      n.add_mix(own_do, u.from(0, other));
      dq.add_mix(own_do.times_rows(c[0], c[1]), s.from(0, key));
      const auto own_x = Strip<T, VALUES>::transposing(x.from(0, top));
      const auto own_u = Strip<T, VALUES>::transposing(u.from(0, top));
      FOR_EACH_CELL(half, i, own_x) dbeta[half] = fma(own_x.cells[half][i], own_u.cells[half][i], dbeta[half]);
      m.add_mix(own_x, u.from(0, other));
      dk.add_mix(own_x.times_rows(-c[0] * gates.beta[token[0]], -c[1] * gates.beta[token[1]]), s.from(0, key));
      const W earlier[2] = {dk.dot(0, own_k), dk.dot(1, own_k)};
      dk.add_mix(own_u.times_rows(gates.e[token[0]], gates.e[token[1]]), ds.from(0, key));
      FOR_EACH(half, 2) far[half] += dk.dot(half, own_k) - earlier[half];
#pragma unroll 4
      for (int row = 0; row < VALUES; ++row) {
        overlap = fma(widen(s(row, threadIdx.x)), widen(ds(row, threadIdx.x)), overlap);  // a thread has a key
      }
    }

    FOR_EACH_CELL(half, cell, n) {
      const int i = token[half], j = other + strip_column(cell);
      const W d = gates.d(i, j);
      n_tile(i, j) = narrow<T>(n.scaled(n.cells[half][cell], d));
      m_tile(i, j) = narrow<T>(m.scaled(m.cells[half][cell], j < i ? -gates.beta[i] * d : 0));
    }
    overlap = block_sum(overlap);  // whose barriers also serve N and M
    dq.add_mix(Strip<T, C>::of(n_tile.from(top, 0)), k);
    dk.add_mix(Strip<T, C>::of(m_tile.from(top, 0)), k);
    W read[2];
    FOR_EACH(half, 2) read[half] = dq.dot(half, own_q) + dk.dot(half, own_k);
    dk.add_mix(Strip<T, C>::transposing(n_tile.from(0, top)), q);
    dk.add_mix(Strip<T, C>::transposing(m_tile.from(0, top)), k);
    FOR_EACH(half, 2) {
      const W after = dq.dot(half, own_q) + dk.dot(half, own_k);
      const W dlogit = lanes_sum<4>(dbeta[half]) * (1 - gates.beta[token[half]]);
      share(0, half, (read[half] - before[half] - far[half]) - (after - read[half]));
      share(1, half, far[half]);
      before[half] = after;
      if (token[half] < at.left) dbeta_logit[(at.token + token[half]) * heads + head] = dlogit;
    }
    __syncthreads();
    const W from_here = running_sum<true>(total(0, lane)), up_to_here = running_sum(lane ? total(1, lane - 1) : 0);
    const W dg = from_here + up_to_here + gates.through() * overlap;
    if (lane < at.left) dlog_decay[(at.token + lane) * heads + head] = gates.decays[lane] ? dg : 0;
  }

  // Back through the norms.
  __syncthreads();
  FOR_EACH(half, 2) {
    share(0, half, dq.dot(half, own_q) * key_size);
    share(1, half, dk.dot(half, own_k));
  }
  __syncthreads();
  FOR_EACH(is_key, 2) {
    auto& grad = is_key ? dk : dq;
    FOR_EACH_CELL(half, i, grad) {
      const W along = total(is_key, token[half]) * widen((is_key ? own_k : own_q)(strip_row(half), strip_column(i)));
      grad.cells[half][i] = grad.scaled(grad.cells[half][i] - along, gates.factor[is_key][token[half]]);
    }
    T* target = dqkv + (at.token + top) * at.width() + at.key_column(is_key, key_head) + key;
    grad.write(target, at.width(), at.left - top, key_size - key);
  }
}

// Rows of one token. A lane has four keys.
template <class T, class W = Wide<T>>
__global__ void delta_step(const T* qkv, const W* beta_logit, const W* log_decay, const int* positions, const int* starts,
                           T* out, W* state, LAYOUT_PARAMETERS) {
  constexpr int N = KEYS / WARP;
  const Layout layout LAYOUT;
  const i64 of_head = blockIdx.x / slices, row = of_head / heads;
  const int head = of_head % heads, column = lane_index() * N, left = key_size - column;
  const bool present = starts[row] == 0, goes_on = positions[row] != 0;
  qkv += row * layout.width();
  Pack<W, N> unit[2];
  FOR_EACH(is_key, 2) {
    unit[is_key] = load<N>(qkv + layout.key_column(is_key, head / layout.group()) + column, left);
    normalise<WARP>(unit[is_key], is_key, key_size);
  }
  const W beta = sigmoid_for<W>(beta_logit[of_head]), decay = exp(log_decay[of_head]);
  const int first = blockIdx.x % slices * STRIP_ROWS, end = min(first + STRIP_ROWS, value_size);
  for (int value = first + warp_index(); value < end; value += WARPS) {
    W* cells = state + (of_head * value_size + value) * key_size + column;
    W result = 0;
    if (present) {
      Pack<W, N> s = {};
      if (goes_on) {
        s = load<N>(cells, left);
        FOR_EACH(i, N) s[i] *= decay;
      }
      const W u = beta * (widen(qkv[layout.value_column(head) + value]) - lanes_sum<WARP>(add_dot(W(0), s, unit[1])));
      FOR_EACH(i, N) s[i] = fma(u, unit[1][i], s[i]);
      store(cells, left, s);
      result = lanes_sum<WARP>(add_dot(W(0), s, unit[0]));
    }
    out[of_head * value_size + value] = narrow<T>(result);
  }
}
