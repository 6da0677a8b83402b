// Finds races by the order that barriers establish, not by the order in which threads happened to run.
//
// Each piece of memory keeps a stamp of its last write and of its last read. A stamp holds the time, which
// advances at every synchronisation, the thread, and a scope: when accesses that nothing orders pile up,
// one stamp stands for them all by widening from a thread to its warp, its block or the grid.
#pragma once

#include <algorithm>

#include "memory.h"

namespace emulator {

using Stamp = u32;  // time:20, scope:2, thread:10
enum Scope : u32 { kThread = 0 << 10, kWarp = 1 << 10, kBlock = 2 << 10, kGrid = 3 << 10 };

constexpr u32 kMaxThreads = 1024;
inline u32 thread_of(Stamp stamp) { return stamp % kMaxThreads; }
inline u32 warp_of(Stamp stamp) { return thread_of(stamp) / 32; }
inline Scope scope_of(Stamp stamp) { return Scope(stamp & kGrid); }

struct alignas(8) Trace {
  Stamp write, read;
  bool operator==(const Trace& other) const { return bit_cast<u64>(*this) == bit_cast<u64>(other); }
};

class History {
 public:
  Stamp launch_start = 0, block_start = 0;

  // Traces are scratch space that every launch reuses: stamps from before it are harmless.
  Trace* take_traces(u64 count) {
    if (count > kCapacity - taken_) fail("host out of memory", kHost, "the launch's arrays are too large");
    taken_ += count;
    ever_taken_ = std::max(ever_taken_, taken_);
    return traces_ + taken_ - count;
  }

  void begin_launch() {
    taken_ = 0;
    launch_start = tick();
  }
  void begin_block() { block_start = barrier_ = tick(); }
  void sync_block() { barrier_ = tick(); }
  void sync_warp(u32 warp) { warp_sync_[warp] = tick(); }
  void sync_some_lanes(u32 warp, u32 lanes, const u32* partners) {
    Stamp time = tick();
    for (u32 lane = 0; lane < 32; ++lane) {
      if (lanes >> lane & 1) partial_sync_[32 * warp + lane] = {time, partners[lane]};
    }
  }

  Stamp stamp(u32 thread, Scope scope = kThread) const { return now_ | scope | thread; }

  // Whether `earlier` is sure to be over before `access`. Anything before `horizon` is.
  bool ordered(Stamp earlier, Stamp access, Stamp horizon) const {
    if (earlier < horizon) return true;
    if (earlier < block_start || scope_of(earlier) == kGrid) return false;
    if (earlier < barrier_) return true;
    if (scope_of(earlier) == kBlock || warp_of(earlier) != warp_of(access)) return false;
    if (scope_of(earlier | access) == kThread && thread_of(earlier) == thread_of(access)) return true;
    if (earlier < warp_sync_[warp_of(access)]) return true;
    const PartialSync& sync = partial_sync_[thread_of(access)];
    return earlier < sync.time && sync.lanes >> thread_of(earlier) % 32 & 1;
  }

  // One stamp that stands for both.
  Stamp merged(Stamp earlier, Stamp access, Stamp horizon) const {
    if (ordered(earlier, access, horizon)) return access;
    Scope distance = earlier < block_start ? kGrid : warp_of(earlier) != warp_of(access) ? kBlock : kWarp;
    return stamp(thread_of(access), std::max(distance, scope_of(earlier)));
  }

 private:
  struct PartialSync {
    Stamp time;
    u32 lanes;
  };
  static constexpr Stamp kTick = 1 << 12;
  static constexpr u64 kCapacity = u64(1) << 37;

  Stamp tick() {
    if (now_ == Stamp(-kTick)) start_over();
    return now_ += kTick;
  }

  // Forgetting when the clock runs out can hide a race across that instant, but cannot invent one.
  void start_over() {
    fill_sparse(reinterpret_cast<u8*>(traces_), 0, ever_taken_ * sizeof(Trace));
    std::fill_n(warp_sync_, 32, 0);
    std::fill_n(partial_sync_, kMaxThreads, PartialSync{});
    now_ = launch_start = block_start = barrier_ = kTick;
    ever_taken_ = taken_;
  }

  Trace* traces_ = reinterpret_cast<Trace*>(map_sparse(kCapacity * sizeof(Trace)));
  u64 taken_ = 0, ever_taken_ = 0;
  Stamp now_ = 0, barrier_ = 0;
  Stamp warp_sync_[32] = {};
  PartialSync partial_sync_[kMaxThreads] = {};
};

}  // namespace emulator
