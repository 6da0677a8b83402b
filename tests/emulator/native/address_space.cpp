#include <cstring>

#include "machine.h"

namespace emulator {
namespace {

constexpr u64 kMaxAllocations = 64;  // that one launch reaches through untagged pointers

u64 distance(const Region& region, u64 address) {
  return address < region.begin ? region.begin - address : address - region.begin - region.size + 1;
}

}  // namespace

AddressSpace::AddressSpace(const Launch& launch, History& history)
    : history_(history), global_shift_(std::countr_zero(launch.program->narrowest_global_store)) {
  u64 threads = launch.block[0] * launch.block[1] * launch.block[2];
  regions_.reserve(launch.range_count + kMaxAllocations);  // so that references to regions stay valid
  for (u64 i = 0; i < launch.range_count; ++i) {
    Region& region = regions_.emplace_back(Region{launch.ranges[i]});
    if (region.space == Space::kGlobal && region.size) {
      region.state = states_of(u64(region.data), region.size, region.name);
      region.piece_shift = global_shift_;
    } else if (region.space == Space::kShared) {
      region.data = storage_.emplace_back(region.size).data();
      region.state = storage_.emplace_back(region.size).data();
      region.piece_shift = std::countr_zero(launch.program->narrowest_shared_store);
      region.traces = take_traces(region.size, region.piece_shift);
    } else if (region.space == Space::kLocal) {
      region.data = storage_.emplace_back(region.size * threads, 0xff).data();
    }
  }
  share_traces_between_overlapping_arrays();
}

// A write through one argument can race with a read through another that aliases it.
void AddressSpace::share_traces_between_overlapping_arrays() {
  std::vector<Region*> arrays;
  for (Region& region : regions_) {
    if (region.space == Space::kGlobal && region.size) arrays.push_back(&region);
  }
  std::sort(arrays.begin(), arrays.end(), [](Region* a, Region* b) { return a->data < b->data; });
  for (auto first = arrays.begin(), last = first; first != arrays.end(); first = last) {
    u64 begin = u64((*first)->data), end = begin + 1;
    for (; last != arrays.end() && u64((*last)->data) < end; ++last) {
      end = std::max(end, u64((*last)->data) + (*last)->size);
    }
    Trace* traces = take_traces(end - begin, global_shift_);
    for (auto array = first; array != last; ++array) {
      (*array)->traces = traces + ((u64((*array)->data) >> global_shift_) - (begin >> global_shift_));
    }
  }
}

void AddressSpace::begin_block() {
  for (Region& region : regions_) {
    if (region.space == Space::kShared) std::fill_n(region.state, region.size, kUnwritten);
  }
}

const Region& AddressSpace::find(u64 address, u32 size, int thread) {
  for (const Region& region : regions_) {
    u64 offset = address - region.begin;
    if (offset < region.size && size <= region.size - offset) return region;
  }

  // A pointer that was not passed as an array is held to its allocation.
  const Allocation* allocation = allocation_at(address);
  if (allocation && allocation == allocation_at(address + size - 1) &&
      regions_.size() < regions_.capacity()) {
    Range whole{u64(allocation->data), allocation->size, allocation->data, "an allocation", Space::kGlobal};
    Trace* traces = take_traces(whole.size, global_shift_);
    return regions_.emplace_back(Region{whole, allocation->state, traces, global_shift_});
  }

  const Region* nearest = nullptr;
  for (const Region& region : regions_) {
    if (region.begin >> kTagShift != address >> kTagShift) continue;
    if (!nearest || distance(region, address) < distance(*nearest, address)) nearest = &region;
  }
  if (!nearest || address < (1 << 30)) {
    fail("out of bounds", thread, "%u bytes at %#lx, which is not device memory", size, address);
  }
  fail("out of bounds", thread, "%u bytes at offset %ld of %s, which has %lu bytes", size,
       s64(address - nearest->begin), nearest->name, nearest->size);
}

}  // namespace emulator
