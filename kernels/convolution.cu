// The short causal convolution of each channel, within documents, with its activation and its gates.
//
//   in = x, or before * values       sum[t] = weight[taps - 1] * in[t] + weight[taps - 2] * in[t - 1] + ...
//   out = f(sum), or after * f(sum), where f is SiLU or nothing
//
// `out` is [rows, length, channels]. So is `x`, or if `gated` it has three such parts: before, after and values.
// `weight` is [channels, taps], and a `state` [rows, taps - 1, channels], with the oldest input first.
// A thread has four channels. It walks along a run of `each` tokens of one row, with the last MOST inputs in registers.
#include "common/pack.cuh"

constexpr int N = 4;

struct Sizes { int length, channels, taps; bool gated; };

// One row's share of the arrays, for this thread's channels.
template <class T, int MOST> struct Channels {
  using W = Wide<T>;
  using Values = Pack<W, N>;
  const T* x;
  const int* starts;
  Sizes sizes;
  RowPack<N> at;
  i64 row;
  int run;
  Values window[MOST] = {};  // by the distance from the token at hand

  DEVICE Channels(const T* x, const int* starts, Sizes sizes, int runs)
      : x(x), starts(starts), sizes(sizes), at(sizes.channels), row(at.row / runs), run(at.row % runs) {}

  DEVICE i64 token(int t) const { return row * sizes.length + t; }
  DEVICE int start(int t) const { return starts[token(t)]; }
  DEVICE i64 in_out(int t) const { return token(t) * sizes.channels + at.column; }
  DEVICE i64 in_x(int t, int part) const {
    return (token(t) * (sizes.gated ? 3 : 1) + part) * sizes.channels + at.column;
  }
  DEVICE i64 in_state(int distance) const {
    return ((row + 1) * (sizes.taps - 1) - distance) * sizes.channels + at.column;
  }

  template <class U> DEVICE Values read(const U* source) const { return load<N>(source, at.left); }
  template <class U> DEVICE void write(U* target, const Values& values) const { store(target, at.left, values); }

  DEVICE Values times_part(Values values, int t, int part) const {
    if (!sizes.gated) return values;
    const Values other = read(x + in_x(t, part));
    FOR_EACH(i, N) values[i] *= other[i];
    return values;
  }

  DEVICE Values input(int t) const { return times_part(read(x + in_x(t, 0)), t, 2); }

  // The window as it was just before token `t`, which has `position` earlier ones in its document.
  DEVICE void recall(int t, int position, const W* state) {
    const int here = t - start(t);
#pragma unroll 1
    for (int distance = MOST - 1; distance > 0; --distance) {
      Values values = {};
      if (distance < sizes.taps && distance <= position) {
        if (distance <= here) values = input(t - distance);
        else if (state) values = read(state + in_state(distance - here));
      }
      push(values);
    }
  }

  DEVICE void push(const Values& values) {
    FOR_EACH(d, MOST - 1) window[MOST - 1 - d] = window[MOST - 2 - d];
    window[0] = values;
  }

  // Also by distance.
  DEVICE void read_weights(Values (&weights)[MOST], const W* weight) const {
    FOR_EACH(d, MOST) FOR_EACH(i, N) {
      weights[d][i] = d < sizes.taps && i < at.left ? weight[(at.column + i + 1) * sizes.taps - 1 - d] : 0;
    }
  }

  DEVICE Values sum(const Values (&weights)[MOST]) const {
    Values total = {};
    FOR_EACH(d, MOST) if (d < sizes.taps) FOR_EACH(i, N) total[i] = fma(weights[d][i], window[d][i], total[i]);
    return total;
  }
};

template <class T, int MOST, class W = Wide<T>>
__global__ void convolution(const T* x, const W* weight, const int* positions, const int* starts, T* out, const W* state,
                            int length, int channels, int taps, bool gated, bool silu, int runs, int each) {
  Channels<T, MOST> own(x, starts, {length, channels, taps, gated}, runs);
  Pack<W, N> weights[MOST];
  own.read_weights(weights, weight);
  const int first = own.run * each, end = min(first + each, length);
  for (int t = first; t < end; ++t) {
    const int start = own.start(t);
    Pack<W, N> result = {};
    if (start <= t) {
      if (t == first || t == start) own.recall(t, positions[own.token(t)], state);
      own.push(own.input(t));
      result = own.sum(weights);
      if (silu) FOR_EACH(i, N) result[i] *= sigmoid_for<T>(result[i]);
      result = own.times_part(result, t, 1);
    }
    own.write(out + own.in_out(t), result);
  }
}

// After `convolution`, the state becomes the window of the row's last token that is not padding.
template <class T, int MOST, class W = Wide<T>>
__global__ void convolution_keep(const T* x, const int* positions, const int* starts, W* state, int length, int channels,
                                 int taps, bool gated) {
  Channels<T, MOST> own(x, starts, {length, channels, taps, gated}, 1);
  int last = length - 1;
  while (last >= 0 && own.start(last) > last) --last;
  if (last < 0) return;
  own.recall(last, positions[own.token(last)], state);
  own.push(own.input(last));
  FOR_EACH(d, MOST - 1) if (d + 1 < taps) own.write(state + own.in_state(d + 1), own.window[d]);
}

// A token's gradient is whole MOST - 1 tokens later, so a thread walks that far beyond its run.
// It leaves the run's share of the weight's gradient in its row of any `partial_dweight`.
template <class T, int MOST, class W = Wide<T>>
__global__ void convolution_backward(const T* dout, const T* x, const W* weight, const int* starts, T* dx, W* partial_dweight,
                                     int length, int channels, int taps, bool gated, bool silu, int runs, int each) {
  Channels<T, MOST> own(x, starts, {length, channels, taps, gated}, runs);
  Pack<W, N> weights[MOST], dweights[MOST] = {}, pending[MOST] = {};
  own.read_weights(weights, weight);
  const int first = own.run * each, end = min(first + each, length);
  for (int t = first; t < end + MOST - 1; ++t) {
    const int position = t < length ? t - own.start(t) : -1;
    Pack<W, N> dafter = {};
    if (position >= 0) {
      if (t == first || position == 0) own.recall(t, position, nullptr);
      own.push(own.input(t));
      const auto sum = own.sum(weights);
      dafter = own.read(dout + own.in_out(t));
      auto dsum = own.times_part(dafter, t, 1);
      FOR_EACH(i, N) {
        const W opening = silu ? sigmoid_for<T>(sum[i]) : 1;
        dafter[i] *= sum[i] * opening;
        if (silu) dsum[i] *= opening * (1 + sum[i] * (1 - opening));
      }
      FOR_EACH(d, MOST) FOR_EACH(i, N) {
        if (d <= position) pending[d][i] = fma(weights[d][i], dsum[i], pending[d][i]);
        if (t < end) dweights[d][i] = fma(own.window[d][i], dsum[i], dweights[d][i]);
      }
    }
    if (gated && t < end) own.write(dx + own.in_x(t, 1), dafter);
    if (const int whole = t - (MOST - 1); whole >= first) {
      own.write(dx + own.in_x(whole, 0), own.times_part(pending[MOST - 1], whole, 2));
      if (gated) own.write(dx + own.in_x(whole, 2), own.times_part(pending[MOST - 1], whole, 0));
    }
    FOR_EACH(d, MOST - 1) pending[MOST - 1 - d] = pending[MOST - 2 - d];
    pending[0] = {};
  }
  if (!partial_dweight) return;
  W* partial = partial_dweight + (own.at.row * channels + own.at.column) * taps;
  FOR_EACH(d, MOST) FOR_EACH(i, N) if (d < taps && i < own.at.left) partial[(i + 1) * taps - 1 - d] = dweights[d][i];
}

// For layers of users' own. A thread has one token, and writes its position, whether that is above 0, and whether it is
// no padding.
template <class W>
__global__ void document_marks(const int* positions, const int* starts, W* marks, int tokens, int length) {
  const int token = flat_pack<1>();
  if (token >= tokens) return;
  const bool present = starts[token] <= token % length;
  const int position = present ? positions[token] : 0;
  marks[token] = position;
  (marks += tokens)[token] = position != 0;
  (marks += tokens)[token] = present;
}
