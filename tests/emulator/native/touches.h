// The exact global bytes that a launch reads and writes, for finding its races with other streams.
#pragma once

#include "traffic.h"

namespace emulator {

// Mirrored in library.py: by Direction, the sorted starts and ends of the stretches that were touched.
struct Touched {
  const u64* edges[2];
  u64 counts[2];
};

class Touches {
 public:
  // Each of the `lanes` accesses `size` bytes at its generic address.
  void add(const u64* addresses, Mask lanes, u32 size, Direction direction);

  // What it points to lasts until the next call of `clear`.
  Touched report();
  void clear();

 private:
  struct Stretch {
    u64 begin, end;
  };
  static constexpr u64 kBatch = 1 << 14;

  void merge(Direction direction);

  std::vector<Stretch> stretches_[2];
  u64 merged_[2] = {};  // how many are sorted and apart
};

}  // namespace emulator
