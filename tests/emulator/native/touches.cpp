#include "touches.h"

namespace emulator {

void Touches::add(const u64* addresses, Mask lanes, u32 size, Direction direction) {
  std::vector<Stretch>& all = stretches_[direction];
  for (int lane : Lanes{lanes}) {
    if (addresses[lane] >> kTagShift >= kSharedTag) continue;
    u64 begin = addresses[lane] % (u64(1) << kTagShift);
    if (!all.empty() && all.back().begin <= begin && begin <= all.back().end) {
      all.back().end = std::max(all.back().end, begin + size);
    } else {
      all.push_back({begin, begin + size});
    }
  }
  if (all.size() > 2 * merged_[direction] + kBatch) merge(direction);
}

void Touches::merge(Direction direction) {
  std::vector<Stretch>& all = stretches_[direction];
  std::sort(all.begin(), all.end(), [](Stretch a, Stretch b) { return a.begin < b.begin; });
  u64 kept = 0;
  for (Stretch next : all) {
    if (kept && next.begin <= all[kept - 1].end) {
      all[kept - 1].end = std::max(all[kept - 1].end, next.end);
    } else {
      all[kept++] = next;
    }
  }
  all.resize(merged_[direction] = kept);
}

Touched Touches::report() {
  Touched touched;
  for (Direction direction : {kRead, kWrite}) {
    merge(direction);
    touched.edges[direction] = reinterpret_cast<const u64*>(stretches_[direction].data());
    touched.counts[direction] = 2 * stretches_[direction].size();
  }
  return touched;
}

void Touches::clear() {
  for (Direction direction : {kRead, kWrite}) {
    stretches_[direction].clear();
    merged_[direction] = 0;
  }
}

}  // namespace emulator
