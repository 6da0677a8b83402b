// A matrix product that the cuBLAS stand-in has accepted, waiting on a stream for its turn.
#pragma once

#include "memory.h"

namespace emulator {

enum class Element : u32 { kF16, kBf16, kF32, kF64, kI8, kI32 };

inline u64 size_of(Element element) {
  constexpr u64 kSizes[] = {2, 2, 4, 8, 1, 4};
  return kSizes[u32(element)];
}

// Column-major, as stored: before any transposition.
struct Matrix {
  u8* data;
  s64 rows, columns, stride;
  Element element;
  bool transposed;
  s64 step;  // from one matrix of a batch to the next, in elements
};

// C = alpha op(A) op(B) + beta C, for each of `count` sets of matrices. Python holds it as plain bytes.
struct Gemm {
  Matrix a, b, c;
  s64 count;
  f64 alpha, beta;
  u64 workspace, workspace_size;
  u64 algorithm;         // picks the order of summation
  bool rounds_partials;  // whether a split sum passes through the output's type
};

}  // namespace emulator
