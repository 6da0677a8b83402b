// Sums of x [outer, n, inner] along n, into a wide out [outer, segments, inner]. A long axis is cut into segments
// of `each`, whose sums the launcher then sums in the same way.
#include "common/sums.cuh"

constexpr int SUM_ROWS = 32, SUM_PACKS = 8;

struct Segment {
  i64 outer, begin, end;

  DEVICE Segment(i64 index, i64 n, int each) {
    const i64 segments = (n + each - 1) / each;
    outer = index / segments;
    begin = index % segments * each;
    end = min(begin + each, n);
  }
};

// A block has SUM_PACKS packs of the columns of one segment. With `add`, the sums accumulate into `out`.
template <class T>
__global__ void __launch_bounds__(SUM_ROWS * SUM_PACKS)
sum_columns(const T* x, Wide<T>* out, i64 n, i64 inner, int each, bool add) {
  constexpr int N = PACK<T>;
  const i64 across = (inner + SUM_PACKS * N - 1) / (SUM_PACKS * N), index = blockIdx.x / across;
  const i64 column = (blockIdx.x % across * SUM_PACKS + threadIdx.x % SUM_PACKS) * N, left = inner - column;
  const Segment segment(index, n, each);
  Pack<Wide<T>, N> sum = {};
  for (i64 row = segment.begin + threadIdx.x / SUM_PACKS; row < segment.end; row += SUM_ROWS) {
    add_row(sum, x + (segment.outer * n + row) * inner + column, left);
  }
  sum_down_columns<SUM_ROWS, SUM_PACKS>(sum);
  if (threadIdx.x >= SUM_PACKS) return;
  if (add) add_row(sum, out + index * inner + column, left);
  store(out + index * inner + column, left, sum);
}

// For inner = 1, where a segment is contiguous. A block has one segment, and overwrites its sum.
template <class T> __global__ void sum_rows(const T* x, Wide<T>* out, i64 n, int each) {
  constexpr int N = PACK<T>;
  const Segment segment(blockIdx.x, n, each);
  Wide<T> sum = 0;
  for (i64 at = segment.begin + threadIdx.x * N; at < segment.end; at += blockDim.x * N) {
    const auto values = load<N>(x + segment.outer * n + at, segment.end - at);
    FOR_EACH(i, N) sum += values[i];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

// The sums of x [rows, width] over runs of `each` rows, added in the order in which a fused kernel adds a bias's gradient.
template <class T> __global__ void sum_runs(const T* x, Wide<T>* partials, i64 rows, int each, int width) {
  constexpr int N = PACK<Wide<T>>;
  const RowPack<N> at(width);
  Pack<Wide<T>, N> sum = {};
  for (i64 row = at.row * each; row < min((at.row + 1) * each, rows); ++row) {
    add_row(sum, x + row * width + at.column, at.left);
  }
  store(partials + at.row * width + at.column, at.left, sum);
}

// out[row, t] = the sum of x[row, starts[t] : ends[t]]. There is a block for each token. That of a document's first
// token writes the whole document, and that of padding writes its own 0.
template <class W> __global__ void document_sums(const W* x, const int* starts, const int* ends, W* out, int length) {
  const int token = blockIdx.x % length, start = starts[blockIdx.x], end = ends[blockIdx.x];
  const i64 row = blockIdx.x - token;
  if (start > token && threadIdx.x == 0) out[blockIdx.x] = 0;
  if (start != token) return;
  W sum = 0;
  for (int at = start + threadIdx.x; at < end; at += blockDim.x) sum += x[row + at];
  sum = block_sum(sum);
  for (int at = start + threadIdx.x; at < end; at += blockDim.x) out[row + at] = sum;
}
