// Optimizer steps over flat buffers, in place, one block a chunk. One launch also divides and clips the gradient,
// refreshes the 16-bit weights and leaves each chunk's checksum. If the flag is raised, it only takes the checksums.
// Each operation and its order is that of gpudrop/backend/cpu/optimizers.py, so the bits are the same.
#include "common/checksum.cuh"
#include "common/chunks.cuh"

// `rule(w, g, at, left, decays)` updates a pack of weights, and its own state at the same place.
template <class T, class W, class Rule>
DEVICE void step(W* weights, const W* gradient, T* narrowed, const Chunk* chunks, const double* verdict,
                 const double* flag, u64* sums, Rule rule) {
  constexpr int N = PACK<W>;
  const Chunk chunk = chunks[blockIdx.x];
  const bool skip = flag && *flag != 0;
  const W divisor = verdict ? verdict[1] : 1, factor = verdict ? verdict[2] : 1;
  Checksum checksum;
  for (int done = threadIdx.x * N; done < chunk.length; done += blockDim.x * N) {
    const i64 at = chunk.start + done;
    const int left = chunk.length - done;
    auto w = load<N>(weights + at, left);
    if (!skip) {
      auto g = load<N>(gradient + at, left);
      FOR_EACH(i, N) g[i] = (g[i] + 0) / divisor * factor;  // a sum that began with its first term may be -0
      rule(w, g, at, left, chunk.decays != 0);
      store(weights + at, left, w);
      if (narrowed) store(narrowed + at, left, w);
    }
    if (sums) checksum.add(w, done, left);
  }
  if (sums) checksum.write(sums);
}

template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(CHUNK_THREADS)
adamw(W* weights, const W* gradient, W* mean, W* square, T* narrowed, const Chunk* chunks, const double* settings,
      const double* verdict, const double* flag, u64* sums) {
  constexpr int N = PACK<W>;
  const W rate = settings[0], decay = settings[1], beta1 = settings[2], rest1 = settings[3];
  const W beta2 = settings[4], rest2 = settings[5], unbias = settings[6], eps = settings[7];
  const auto rule = [&](Pack<W, N>& w, const Pack<W, N>& g, i64 at, int left, bool decays) {
    auto m = load<N>(mean + at, left), v = load<N>(square + at, left);
    FOR_EACH(i, N) {
      m[i] = m[i] * beta1 + rest1 * g[i];
      v[i] = v[i] * beta2 + g[i] * g[i] * rest2;
      if (decays) w[i] -= decay * w[i];
      w[i] -= rate * m[i] / (sqrt(v[i]) * unbias + eps);
    }
    store(mean + at, left, m);
    store(square + at, left, v);
  };
  step(weights, gradient, narrowed, chunks, verdict, flag, sums, rule);
}

template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(CHUNK_THREADS)
sgd(W* weights, const W* gradient, W* velocity, T* narrowed, const Chunk* chunks, const double* settings,
    const double* verdict, const double* flag, u64* sums) {
  constexpr int N = PACK<W>;
  const W rate = settings[0], momentum = settings[1];
  const auto rule = [&](Pack<W, N>& w, const Pack<W, N>& g, i64 at, int left, bool) {
    auto v = load<N>(velocity + at, left);
    FOR_EACH(i, N) {
      v[i] = momentum * v[i] + g[i];
      w[i] -= rate * v[i];
    }
    store(velocity + at, left, v);
  };
  step(weights, gradient, narrowed, chunks, verdict, flag, sums, rule);
}

// target += source. A thread has one pack.
template <class W> __global__ void fold(const W* source, W* target, i64 size) {
  constexpr int N = PACK<W>;
  const i64 at = flat_pack<N>();
  if (at >= size) return;
  const auto added = load<N>(source + at, size - at);
  auto sum = load<N>(target + at, size - at);
  FOR_EACH(i, N) sum[i] += added[i];
  store(target + at, size - at, sum);
}
