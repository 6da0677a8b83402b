#include "traffic.h"

#include <span>

namespace emulator {
namespace {

constexpr u32 kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

// The addresses of some lanes, sorted, with no tags and no repeats.
class Distinct {
 public:
  Distinct(const u64* addresses, Mask lanes) {
    for (int lane : Lanes{lanes}) values_[size_++] = addresses[lane] % (u64(1) << kTagShift);
    std::sort(values_, values_ + size_);
    size_ = std::unique(values_, values_ + size_) - values_;
  }

  std::span<const u64> addresses() const { return {values_, size_}; }

 private:
  u64 values_[kLanes];
  size_t size_ = 0;
};

}  // namespace

void TrafficCounter::request(const u64* addresses, Mask lanes, u32 size, Direction direction) {
  Mask global = 0, shared = 0;
  for (int lane : Lanes{lanes}) {
    u64 tag = addresses[lane] >> kTagShift;
    global |= Mask(tag < kSharedTag) << lane;
    shared |= Mask(tag == kSharedTag) << lane;
  }
  if (global) global_request(addresses, global, size, direction);
  if (shared) shared_request(addresses, shared, size);
}

void TrafficCounter::product(const Warp& warp) {
  ++traffic_.products;
  traffic_.products_during_copies += !warp.pending[0].empty();
}

// An access is aligned to its size, so it lies in one sector, and two are either the same or apart.
void TrafficCounter::global_request(const u64* addresses, Mask lanes, u32 size, Direction direction) {
  Distinct distinct(addresses, lanes);
  u64 last = ~u64(0);
  for (u64 address : distinct.addresses()) {
    traffic_.used_bytes += size;
    u64 sector = address / kSectorBytes, bit = u64(1) << sector % 64;
    if (sector == last) continue;
    last = sector;
    ++traffic_.sectors;
    u64& touched = touched_[direction][sector / 64];
    traffic_.distinct_sectors += !(touched & bit);
    touched |= bit;
  }
}

// The banks serve 128 bytes at a time: a warp's accesses of up to 4 bytes, half a warp's of 8, a quarter's of 16.
// Such a phase is repeated until each bank has given all the different words that were asked of it.
void TrafficCounter::shared_request(const u64* addresses, Mask lanes, u32 size) {
  ++traffic_.shared_requests;
  u32 width = std::max(size, kBankBytes), phase = kBanks * kBankBytes / width;
  for (u32 first = 0; first < kLanes; first += phase) {
    Distinct distinct(addresses, lanes & kAllLanes >> (kLanes - phase) << first);
    u32 asked[kBanks] = {}, passes = 1;
    u64 last = ~u64(0);
    for (u64 address : distinct.addresses()) {
      if (address / width != last) passes = std::max(passes, ++asked[address / width % phase]);
      last = address / width;
    }
    traffic_.bank_conflicts += passes - 1;
  }
}

}  // namespace emulator
