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

// When each warp last synchronised as a whole, and each thread with only some of its warp.
struct WarpSyncs {
  struct Partial {
    Stamp time;
    u32 lanes;
  };
  Stamp whole[kMaxThreads / 32];
  Partial partial[kMaxThreads];
};

// The times that decide whether two accesses race. It is small, so that hot loops can keep a copy.
struct Clock {
  Stamp now, launch_start, block_start, barrier;
  const WarpSyncs* syncs;

  Stamp stamp(u32 thread, Scope scope = kThread) const { return now | scope | thread; }

  // Whether `earlier` is sure to be over before `access`. Anything before `horizon` is.
  [[gnu::always_inline]] bool ordered(Stamp earlier, Stamp access, Stamp horizon) const {
    if (earlier < horizon) [[likely]]
      return true;
    if (earlier < block_start || scope_of(earlier) == kGrid) return false;
    if (earlier < barrier) return true;
    if (scope_of(earlier) == kBlock || warp_of(earlier) != warp_of(access)) return false;
    if (scope_of(earlier | access) == kThread && thread_of(earlier) == thread_of(access)) return true;
    if (earlier < syncs->whole[warp_of(access)]) return true;
    const WarpSyncs::Partial& sync = syncs->partial[thread_of(access)];
    return earlier < sync.time && sync.lanes >> thread_of(earlier) % 32 & 1;
  }

  // One stamp that stands for both.
  [[gnu::always_inline]] Stamp merged(Stamp earlier, Stamp access, Stamp horizon) const {
    if (ordered(earlier, access, horizon)) return access;
    u32 distance = earlier < block_start ? kGrid : warp_of(earlier) != warp_of(access) ? kBlock : kWarp;
    return stamp(thread_of(access), Scope(distance > scope_of(earlier) ? distance : scope_of(earlier)));
  }
};

class History {
 public:
  const Clock& clock() const { return clock_; }

  // Traces are scratch space that every launch reuses: stamps from before it are harmless.
  Trace* take_traces(u64 count) {
    if (count > kCapacity - taken_) fail("host out of memory", kHost, "the launch's arrays are too large");
    taken_ += count;
    ever_taken_ = std::max(ever_taken_, taken_);
    return traces_ + taken_ - count;
  }

  void begin_launch() {
    taken_ = 0;
    clock_.launch_start = tick();
  }
  void begin_block() { clock_.block_start = clock_.barrier = tick(); }
  void sync_block() { clock_.barrier = tick(); }
  void sync_warp(u32 warp) { syncs_.whole[warp] = tick(); }
  void sync_some_lanes(u32 warp, u32 lanes, const u32* partners) {
    Stamp time = tick();
    for (u32 lane = 0; lane < 32; ++lane) {
      if (lanes >> lane & 1) syncs_.partial[32 * warp + lane] = {time, partners[lane]};
    }
  }

 private:
  static constexpr Stamp kTick = 1 << 12;
  static constexpr u64 kCapacity = u64(1) << 38;

  Stamp tick() {
    if (clock_.now == Stamp(-kTick)) start_over();
    return clock_.now += kTick;
  }

  // Forgetting when the clock runs out can hide a race across that instant, but cannot invent one.
  void start_over() {
    fill_sparse(reinterpret_cast<u8*>(traces_), 0, ever_taken_ * sizeof(Trace));
    ever_taken_ = taken_;
    syncs_ = {};
    clock_ = {kTick, kTick, kTick, kTick, &syncs_};
  }

  Trace* traces_ = reinterpret_cast<Trace*>(map_sparse(kCapacity * sizeof(Trace)));
  u64 taken_ = 0, ever_taken_ = 0;
  WarpSyncs syncs_ = {};
  Clock clock_ = {0, 0, 0, 0, &syncs_};
};

}  // namespace emulator
