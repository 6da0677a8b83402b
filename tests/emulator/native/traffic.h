// Counts of what a launch asks of memory. A request is one instruction of one warp, as the PTX has it.
#pragma once

#include <unordered_map>

#include "machine.h"

namespace emulator {

// Mirrored in library.py, which says what each field means.
struct Traffic {
  u64 used_bytes, sectors, distinct_sectors;
  u64 shared_requests, bank_conflicts;
  u64 products, products_during_copies;
};

enum Direction { kRead, kWrite };

class TrafficCounter {
 public:
  explicit TrafficCounter(Traffic& traffic) : traffic_(traffic) {}

  // Each of the `lanes` accesses `size` bytes at its generic address.
  void request(const u64* addresses, Mask lanes, u32 size, Direction direction);
  void product(const Warp& warp);

 private:
  void global_request(const u64* addresses, Mask lanes, u32 size, Direction direction);
  void shared_request(const u64* addresses, Mask lanes, u32 size);

  Traffic& traffic_;
  std::unordered_map<u64, u64> touched_[2];  // by direction: a bit for each of 64 neighbouring sectors
};

}  // namespace emulator
