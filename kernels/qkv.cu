// All that comes between the product and attention, in one pass: a bias, an RMS norm of each head, and RoPE.
//
//   v = x + bias      n = v / sqrt(mean(v^2) + eps), over a head      out = turn(n * gain)
//   g = turn^-1(dout) * gain      dx = (g - n * mean(g * n)) / sqrt(mean(v^2) + eps)
//
// Values are not turned, and have no gain: they come out as n with `value_norm`, and else as v.
// A null `bias`, `query_gain` or `cos_sin` leaves that step out. Rows are as in attention, and `cos_sin` as in rope.cu.
// A few neighbouring lanes take a slice of a head, PACKS packs each. A head with a norm is never more than one slice.
#include "common/sums.cuh"
#include "common/turn.cuh"

constexpr int N = 4;

// This thread's part of each row. The grid has a whole number of blocks for each run of rows.
template <int PACKS> struct HeadPart {
  template <class W> using Packs = Pack<W, N>[PACKS];
  i64 run;
  int lanes, head, size, width, query_heads, kv_heads, first, end;

  DEVICE HeadPart(int query_heads, int kv_heads, int size, int lanes)
      : lanes(lanes), size(size), width((query_heads + 2 * kv_heads) * size), query_heads(query_heads), kv_heads(kv_heads) {
    const int span = lanes * PACKS * N, slices = (size + span - 1) / span;
    const u32 blocks = (width / size * slices * lanes + blockDim.x - 1) / blockDim.x;
    const int thread = blockIdx.x % blocks * blockDim.x + threadIdx.x, slice = thread / lanes;
    run = blockIdx.x / blocks;
    head = slice / slices;
    first = slice % slices * span + thread % lanes * N;
    end = head * size < width ? size : 0;  // spare threads have nothing, but join in the shuffles
  }

  DEVICE bool is_query() const { return head < query_heads; }
  DEVICE bool is_value() const { return head >= query_heads + kv_heads; }
  DEVICE i64 in_row(i64 row) const { return row * width + head * size; }

  // These take the address of the head.
  template <class T> DEVICE void read(Packs<Wide<T>>& packs, const T* source) const {
    FOR_EACH(p, PACKS) packs[p] = load<N>(source + first + p * lanes * N, end - first - p * lanes * N);
  }

  template <class T> DEVICE void write(T* target, const Packs<Wide<T>>& packs) const {
    FOR_EACH(p, PACKS) store(target + first + p * lanes * N, end - first - p * lanes * N, packs[p]);
  }

  template <class W> DEVICE W mean_product(const Packs<W>& a, const Packs<W>& b) const {
    W sum = 0;
    FOR_EACH(p, PACKS) sum = add_dot(sum, a[p], b[p]);
    for (int distance = 1; distance < lanes; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum / size;
  }

  template <class W> DEVICE void rotate(Packs<W>& packs, const W* cos_sin, int position, bool inverse) const {
    Packs<W> angles;
    read(angles, cos_sin + i64(position) * size);
    FOR_EACH(p, PACKS) turn(packs[p], angles[p], inverse);
  }
};

#define FOR_EACH_CELL(p, i) FOR_EACH(p, PACKS) FOR_EACH(i, N)

template <class T, int PACKS, class W = Wide<T>>
__global__ void qkv(const T* x, const W* bias, const W* query_gain, const W* key_gain, const int* positions,
                    const W* cos_sin, T* out, int query_heads, int kv_heads, int size, int lanes, W eps,
                    bool value_norm) {
  const HeadPart<PACKS> part(query_heads, kv_heads, size, lanes);
  Pack<W, N> values[PACKS], other[PACKS];
  part.read(values, x + part.in_row(part.run));
  if (bias) {
    part.read(other, bias + part.in_row(0));
    FOR_EACH_CELL(p, i) values[p][i] += other[p][i];
  }
  if (query_gain) {
    const W inverse = 1 / sqrt(part.mean_product(values, values) + eps);
    if (!part.is_value()) {
      part.read(other, part.is_query() ? query_gain : key_gain);
      FOR_EACH_CELL(p, i) values[p][i] *= inverse * other[p][i];
    } else if (value_norm) {
      FOR_EACH_CELL(p, i) values[p][i] *= inverse;
    }
  }
  if (cos_sin && !part.is_value()) part.rotate(values, cos_sin, positions[part.run], false);
  part.write(out + part.in_row(part.run), values);
}

// A thread takes `each` consecutive rows, and leaves their sums in those partials that are not null: [runs, width]
// for the bias, and [runs, heads, size] for each gain. `x` is read only for a norm.
template <class T, int PACKS, class W = Wide<T>>
__global__ void qkv_backward(const T* dout, const T* x, const W* bias, const W* query_gain, const W* key_gain,
                             const int* positions, const W* cos_sin, T* dx, W* partial_dbias, W* partial_dquery_gain,
                             W* partial_dkey_gain, i64 rows, int each, int query_heads, int kv_heads, int size,
                             int lanes, W eps, bool value_norm) {
  const HeadPart<PACKS> part(query_heads, kv_heads, size, lanes);
  const bool gained = query_gain && !part.is_value(), normed = gained || (query_gain && value_norm);
  Pack<W, N> biases[PACKS] = {}, gains[PACKS], dbias[PACKS] = {}, dgain[PACKS] = {};
  FOR_EACH_CELL(p, i) gains[p][i] = 1;
  if (normed && bias) part.read(biases, bias + part.in_row(0));
  if (gained) part.read(gains, part.is_query() ? query_gain : key_gain);

  for (i64 row = part.run * each; row < min((part.run + 1) * each, rows); ++row) {
    Pack<W, N> grad[PACKS], values[PACKS] = {}, scaled[PACKS];
    part.read(grad, dout + part.in_row(row));
    if (normed) part.read(values, x + part.in_row(row));
    if (cos_sin && !part.is_value()) part.rotate(grad, cos_sin, positions[row], true);
    if (query_gain) {
      FOR_EACH_CELL(p, i) values[p][i] += biases[p][i];
      const W inverse = 1 / sqrt(part.mean_product(values, values) + eps);
      FOR_EACH_CELL(p, i) {
        values[p][i] *= inverse;
        scaled[p][i] = grad[p][i] * gains[p][i];
        dgain[p][i] = fma(grad[p][i], values[p][i], dgain[p][i]);
      }
      const W along = part.mean_product(scaled, values);
      if (normed) FOR_EACH_CELL(p, i) grad[p][i] = (scaled[p][i] - values[p][i] * along) * inverse;
    }
    FOR_EACH_CELL(p, i) dbias[p][i] += grad[p][i];
    part.write(dx + part.in_row(row), grad);
  }

  if (partial_dbias) part.write(partial_dbias + part.in_row(part.run), dbias);
  if (part.is_query() && partial_dquery_gain) {
    part.write(partial_dquery_gain + (part.run * query_heads + part.head) * size, dgain);
  } else if (!part.is_query() && gained && partial_dkey_gain) {
    part.write(partial_dkey_gain + (part.run * kv_heads + part.head - query_heads) * size, dgain);
  }
}
