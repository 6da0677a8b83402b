// Muon, on a stack of equal matrices: the momentum, the passes between the products that orthogonalize it, and the step.
// All but `quintic` take one block a chunk of a matrix, so a matrix's bits do not depend on what else is in the stack.
// Each operation and its order is that of gpudrop/backend/cpu/optimizers.py.
#include "common/checksum.cuh"
#include "common/chunks.cuh"

constexpr int CHUNK = 1 << 15;

struct Place { i64 start, first_sum, decays; };  // of a matrix in the flat buffers: a row of the host's table

// This block's chunk, in a stack of matrices of `size` elements each.
struct MatrixChunk {
  int chunks, matrix, index, length;
  i64 in_matrix, in_stack;

  DEVICE explicit MatrixChunk(i64 size) {
    chunks = (size + CHUNK - 1) / CHUNK;
    matrix = blockIdx.x / chunks;
    index = blockIdx.x % chunks;
    in_matrix = i64(index) * CHUNK;
    in_stack = matrix * size + in_matrix;
    length = min(size - in_matrix, i64(CHUNK));
  }
};

template <class W>
__global__ void __launch_bounds__(CHUNK_THREADS)
muon_momentum(const W* gradient, W* momentum, W* direction, const Place* places, const double* settings,
              const double* verdict, const double* flag, i64 size) {
  constexpr int N = PACK<W>;
  const MatrixChunk chunk(size);
  const bool skip = flag && *flag != 0;
  const W keep = settings[2], rest = settings[3], divisor = verdict ? verdict[1] : 1, factor = verdict ? verdict[2] : 1;
  gradient += places[chunk.matrix].start + chunk.in_matrix;
  for (int done = threadIdx.x * N; done < chunk.length; done += blockDim.x * N) {
    const int left = chunk.length - done;
    Pack<W, N> u = {};
    if (!skip) {
      const auto g = load<N>(gradient + done, left);
      auto m = load<N>(momentum + chunk.in_stack + done, left);
      FOR_EACH(i, N) {
        const W term = (g[i] + 0) / divisor * factor * rest;  // a sum that began with its first term may be -0
        m[i] = m[i] * keep + term;
        u[i] = m[i] * keep + term;
      }
      store(momentum + chunk.in_stack + done, left, m);
    }
    store(direction + chunk.in_stack + done, left, u);
  }
}

// Overwrites one sum for each chunk.
template <class W> __global__ void __launch_bounds__(CHUNK_THREADS) matrix_squares(const W* x, W* squares, i64 size) {
  constexpr int N = PACK<W>;
  const MatrixChunk chunk(size);
  W sum = 0;
  for (int done = threadIdx.x * N; done < chunk.length; done += blockDim.x * N) {
    const auto values = load<N>(x + chunk.in_stack + done, chunk.length - done);
    sum = add_dot(sum, values, values);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

// out = x / max(norm of its matrix, least). Every block adds up its matrix's squares, in the same order.
template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(CHUNK_THREADS) normalize(const W* x, const W* squares, T* out, double least, i64 size) {
  constexpr int N = PACK<W>;
  const MatrixChunk chunk(size);
  W sum = 0;
  for (int i = threadIdx.x; i < chunk.chunks; i += blockDim.x) sum += squares[chunk.matrix * chunk.chunks + i];
  const W norm = fmax(sqrt(block_sum(sum)), W(least));
  for (int done = threadIdx.x * N; done < chunk.length; done += blockDim.x * N) {
    auto values = load<N>(x + chunk.in_stack + done, chunk.length - done);
    FOR_EACH(i, N) values[i] /= norm;
    store(out + chunk.in_stack + done, chunk.length - done, values);
  }
}

// factor = c * factor + b * gram + a * identity, for square matrices. A thread has one pack.
template <class T, class W = Wide<T>>
__global__ void quintic(const T* gram, T* factor, double a, double b, double c, int side, i64 size) {
  constexpr int N = PACK<T>;
  const i64 at = flat_pack<N>();
  if (at >= size) return;
  const auto g = load<N>(gram + at, size - at);
  auto f = load<N>(factor + at, size - at);
  int column = at % side, row = at / side % side;
  FOR_EACH(i, N) {
    f[i] = f[i] * W(c) + g[i] * W(b);
    if (row == column) f[i] += W(a);
    if (++column == side) column = 0, row = row + 1 == side ? 0 : row + 1;
  }
  store(factor + at, size - at, f);
}

// Also refreshes the 16-bit weights and leaves each chunk's checksum. If the flag is raised, it only takes those.
template <class T, class W = Wide<T>>
__global__ void __launch_bounds__(CHUNK_THREADS)
muon_step(W* weights, const T* update, T* narrowed, const Place* places, const double* settings, double scale,
          const double* flag, u64* sums, i64 size) {
  constexpr int N = PACK<W>;
  const MatrixChunk chunk(size);
  const Place place = places[chunk.matrix];
  const bool skip = flag && *flag != 0;
  const W rate = settings[0] * scale, decay = settings[1];
  Checksum checksum;
  for (int done = threadIdx.x * N; done < chunk.length; done += blockDim.x * N) {
    const i64 at = place.start + chunk.in_matrix + done;
    const int left = chunk.length - done;
    auto w = load<N>(weights + at, left);
    if (!skip) {
      const auto u = load<N>(update + chunk.in_stack + done, left);
      FOR_EACH(i, N) {
        if (place.decays) w[i] -= decay * w[i];
        w[i] -= rate * u[i];
      }
      store(weights + at, left, w);
      if (narrowed) store(narrowed + at, left, w);
    }
    if (sums) checksum.add(w, done, left);
  }
  if (!sums) return;
  const u64 sum = block_sum(checksum.own);
  if (threadIdx.x == 0) sums[place.first_sum + chunk.index] = sum;
}
