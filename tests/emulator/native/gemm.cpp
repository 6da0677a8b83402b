// Checks a matrix product's memory and computes it.
#include "gemm.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace emulator {
namespace {

// Calls visit(T{}) with the C++ type of a float element.
template <class Visit>
void with_type(Element element, Visit visit) {
  switch (element) {
    case Element::kF16: return visit(f16{});
    case Element::kBf16: return visit(bf16{});
    case Element::kF32: return visit(f32{});
    case Element::kF64: return visit(f64{});
    default: return;
  }
}

struct Footprint {
  u8 *data, *states;
  s64 columns, column_bytes, stride_bytes;

  Footprint(const Matrix& matrix, const char* name)
      : data(matrix.data),
        columns(matrix.columns),
        column_bytes(matrix.rows * size_of(matrix.element)),
        stride_bytes(matrix.stride * size_of(matrix.element)) {
    states = states_of(u64(data), (columns - 1) * stride_bytes + column_bytes, name);
  }

  void require_all_written(const char* name) const {
    for (s64 j = 0; j < columns; ++j)
      require_written(states + j * stride_bytes, column_bytes, j * stride_bytes, name);
  }

  void mark_written() const {
    for (s64 j = 0; j < columns; ++j) memset(states + j * stride_bytes, kWritten, column_bytes);
  }

  // Column by column, because blocks of one wide matrix interleave without overlapping.
  bool overlaps(const Footprint& other) const {
    for (s64 i = 0, j = 0; i < columns && j < other.columns;) {
      u8 *mine = data + i * stride_bytes, *theirs = other.data + j * other.stride_bytes;
      if (mine < theirs + other.column_bytes && theirs < mine + column_bytes) return true;
      ++(mine < theirs ? i : j);
    }
    return false;
  }
};

// The registers of the inner loop hold a tile of C: two vectors down and kTileColumns across.
template <class T>
constexpr int kTileRows = 64 / sizeof(T);
constexpr int kTileColumns = 6;

// Lays lines of a matrix out in panels of kWidth, each running along k in the order given.
template <class T, int kWidth>
std::vector<T> pack(const Matrix& matrix, bool k_runs_down, const std::vector<s64>& order) {
  s64 lines = k_runs_down ? matrix.columns : matrix.rows, depth = order.size();
  s64 line_step = k_runs_down ? matrix.stride : 1, k_step = k_runs_down ? 1 : matrix.stride;
  std::vector<T> panels((lines + kWidth - 1) / kWidth * kWidth * depth);
  with_type(matrix.element, [&]<class Stored>(Stored) {
    for (s64 first = 0; first < lines; first += kWidth) {
      s64 width = std::min<s64>(kWidth, lines - first);
      for (s64 k = 0; k < depth; ++k) {
        auto source = reinterpret_cast<const Stored*>(matrix.data) + first * line_step + order[k] * k_step;
        T* target = &panels[first * depth + k * kWidth];
        for (s64 i = 0; i < width; ++i) target[i] = source[i * line_step];
      }
    }
  });
  return panels;
}

template <class T>
using Tile = T[kTileColumns][kTileRows<T>];

template <class T>
[[gnu::optimize("fp-contract=fast"), gnu::noinline]] void multiply_panels(const T* a, const T* b, s64 depth,
                                                                          Tile<T>& tile) {
  typedef T Vector __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));
  Vector sums[kTileColumns][2] = {};
  for (s64 k = 0; k < depth; ++k, a += kTileRows<T>, b += kTileColumns) {
    Vector top = reinterpret_cast<const Vector*>(a)[0], bottom = reinterpret_cast<const Vector*>(a)[1];
#pragma GCC unroll 6
    for (int j = 0; j < kTileColumns; ++j) {
      sums[j][0] += top * b[j];
      sums[j][1] += bottom * b[j];
    }
  }
#pragma GCC unroll 6
  for (int j = 0; j < kTileColumns; ++j) {
    reinterpret_cast<Vector*>(tile[j])[0] = sums[j][0];
    reinterpret_cast<Vector*>(tile[j])[1] = sums[j][1];
  }
}

// Each algorithm starts the sum over k somewhere else, and half of them run backwards.
std::vector<s64> summation_order(s64 depth, u64 algorithm) {
  std::vector<s64> order(depth);
  for (s64 k = 0; k < depth; ++k) order[algorithm & 1 ? depth - 1 - k : k] = (k + (algorithm >> 1)) % depth;
  return order;
}

template <class T, class Stored>
void multiply(const Gemm& gemm, s64 depth) {
  std::vector<s64> order = summation_order(depth, gemm.algorithm);
  std::vector<T> a = pack<T, kTileRows<T>>(gemm.a, gemm.a.transposed, order);
  std::vector<T> b = pack<T, kTileColumns>(gemm.b, !gemm.b.transposed, order);
  const Matrix& c = gemm.c;
  T alpha = gemm.alpha, beta = gemm.beta;
  s64 split = gemm.rounds_partials ? depth / 2 : 0;

  for (s64 column = 0; column < c.columns; column += kTileColumns) {
    for (s64 row = 0; row < c.rows; row += kTileRows<T>) {
      const T *a_panel = a.data() + row * depth, *b_panel = b.data() + column * depth;
      Tile<T> tile, partial;
      multiply_panels(a_panel + split * kTileRows<T>, b_panel + split * kTileColumns, depth - split, tile);
      if (split) multiply_panels(a_panel, b_panel, split, partial);
      s64 rows = std::min<s64>(kTileRows<T>, c.rows - row);
      for (s64 j = 0; j < std::min<s64>(kTileColumns, c.columns - column); ++j) {
        Stored* target = reinterpret_cast<Stored*>(c.data) + (column + j) * c.stride + row;
        for (s64 i = 0; i < rows; ++i) {
          T sum = split ? T(Stored(tile[j][i])) + T(Stored(partial[j][i])) : tile[j][i];
          target[i] = Stored(beta == 0 ? alpha * sum : alpha * sum + beta * T(target[i]));
        }
      }
    }
  }
}

// Int8 into int32, with both operands along the sum. It wraps, as the hardware does.
void multiply_integers(const Gemm& gemm, s64 depth) {
  s32 alpha = gemm.alpha, beta = gemm.beta;
  for (s64 column = 0; column < gemm.c.columns; ++column) {
    auto b = reinterpret_cast<const signed char*>(gemm.b.data) + column * gemm.b.stride;
    s32* target = reinterpret_cast<s32*>(gemm.c.data) + column * gemm.c.stride;
    for (s64 row = 0; row < gemm.c.rows; ++row) {
      auto a = reinterpret_cast<const signed char*>(gemm.a.data) + row * gemm.a.stride;
      s32 sum = 0;
      for (s64 k = 0; k < depth; ++k) sum += a[k] * b[k];
      target[row] = alpha * sum + (beta ? beta * target[row] : 0);
    }
  }
}

// Only its two ends, since all of it would cost more than a small product does.
void spoil_workspace(u64 address, u64 size) {
  u8* states = states_of(address, size, "the workspace");
  u64 end_size = std::min<u64>(size, 16 << 10);
  memset(states, kUnwritten, end_size);
  memset(states + size - end_size, kUnwritten, end_size);
}

// Each C is held to the inputs of its own product, and to the C before it.
void run_member(Gemm gemm, s64 index) {
  Matrix previous = gemm.c;
  previous.data += (index - 1) * previous.step * s64(size_of(previous.element));
  for (Matrix* matrix : {&gemm.a, &gemm.b, &gemm.c}) {
    matrix->data += index * matrix->step * s64(size_of(matrix->element));
  }
  Footprint c(gemm.c, "C");
  if (index && c.overlaps(Footprint(previous, "C"))) fail("overlap", kHost, "C overlaps %s", "another C");
  if (gemm.beta != 0) c.require_all_written("C");
  s64 depth = gemm.alpha == 0 ? 0 : gemm.a.transposed ? gemm.a.rows : gemm.a.columns;
  if (depth) {
    Footprint a(gemm.a, "A"), b(gemm.b, "B");
    a.require_all_written("A");
    b.require_all_written("B");
    if (c.overlaps(a) || c.overlaps(b)) fail("overlap", kHost, "C overlaps %s", c.overlaps(a) ? "A" : "B");
  }
  if (gemm.c.element == Element::kI32) multiply_integers(gemm, depth);
  with_type(gemm.c.element, [&]<class Stored>(Stored) {
    multiply<std::conditional_t<std::is_same_v<Stored, f64>, f64, f32>, Stored>(gemm, depth);
  });
  c.mark_written();
}

}  // namespace

EXPORT const Fault* emulator_gemm(const Gemm* gemm) {
  return reporting([&] {
    if (gemm->workspace_size) spoil_workspace(gemm->workspace, gemm->workspace_size);
    for (s64 index = 0; index < gemm->count; ++index) run_member(*gemm, index);
  });
}

}  // namespace emulator
