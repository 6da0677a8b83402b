// The checks that every memory access of a kernel goes through.
#pragma once

#include <cstring>

#include "touches.h"

namespace emulator {

// One lane's access. The functions that report faults take it by value, so that it can live in registers.
struct Place {
  const Region* region;
  u64 offset;
  int thread;
};

[[noreturn, gnu::cold]] void fail_misaligned(Place place, u32 size);
[[noreturn, gnu::cold]] void fail_unready(Place place, u32 size);
[[noreturn, gnu::cold]] void fail_race(Place place, const char* conflict, Stamp earlier, Stamp block_start);

// The accesses of one instruction, of kSize bytes a lane. Most of a kernel's time is spent here.
template <u32 kSize>
class Accessor {
 public:
  Accessor(Warp& warp, const Instruction& instruction)
      : Accessor(warp, instruction.operand[0], instruction.wide_address, instruction.offset,
                 instruction.access) {}

  Accessor(Warp& warp, u32 row, bool wide, s64 offset, Access access)
      : warp_(warp), clock_(warp.block.history.clock()), first_thread_(warp.thread(0)), access_(access) {
    const Row* base = warp.rows + row;
    if (wide) {
      for (int lane = 0; lane < kLanes; ++lane) {
        addresses_[lane] = (base[0][lane] | u64(base[1][lane]) << 32) + offset;
      }
    } else {  // the sum wraps around inside the window that the offset's upper half selects
      for (int lane = 0; lane < kLanes; ++lane) {
        addresses_[lane] = (offset & ~s64(0xffffffff)) | u32(base[0][lane] + offset);
      }
    }
  }

  void count(Mask lanes, Direction direction) const {
    if (warp_.block.counter) warp_.block.counter->request(addresses_, lanes, kSize, direction);
    if (warp_.block.touches) warp_.block.touches->add(addresses_, lanes, kSize, direction);
  }

  // Whether the whole warp names the same bytes, so that one check serves for all.
  [[gnu::always_inline]] bool is_broadcast() {
    if (warp_.active != kAllLanes || addresses_[0] != addresses_[kLanes - 1]) return false;
    u64 differences = 0;
    for (u64 address : addresses_) differences |= address ^ addresses_[0];
    locate(0, kSize);
    return !differences && region_.space != Space::kLocal;
  }

  // Checks a read of the first `size` bytes at the lane's address, and returns them.
  [[gnu::always_inline]] const u8* read(int lane, Scope scope = kThread, u32 size = kSize) {
    locate(lane, size);
    if (!region_.state) return untracked_data();
    if (!all_written(size)) fail_unready(place_, size);
    if (access_ != Access::kVolatile) trace_read(clock_.stamp(place_.thread, scope), size);
    return data();
  }

  [[gnu::always_inline]] void write(int lane, const void* value) {
    locate(lane, kSize);
    if (!region_.state) {
      if (region_.space == Space::kReadOnly) {
        fail("out of bounds", place_.thread, "%s is read-only", region_.name);
      }
      memcpy(untracked_data(), value, kSize);
      return;
    }
    if (region_.space == Space::kShared && any_in_flight()) fail_unready(place_, kSize);
    if (access_ != Access::kVolatile) trace_write(clock_.stamp(place_.thread), value);
    memset(state(), kWritten, kSize);
    memcpy(data(), value, kSize);
  }

  // Puts the bytes just written out of reach until their thread waits for `group`.
  PendingCopy hold(u32 group) {
    memset(state(), kInFlight, kSize);
    return {state(), trace(), kSize, pieces(kSize), group};
  }

 private:
  [[gnu::always_inline]] void locate(int lane, u32 size) {
    u64 address = addresses_[lane];
    place_.thread = first_thread_ + lane;
    place_.offset = address - region_.begin;
    if (place_.offset >= region_.size || size > region_.size - place_.offset) [[unlikely]] {
      place_.region = &warp_.block.memory.find(address, size, place_.thread);
      region_ = *place_.region;
      place_.offset = address - region_.begin;
      // Blocks may talk through global memory after a fence, in ways that stamps cannot follow.
      bool across_blocks = region_.space == Space::kGlobal && !warp_.block.launch.program->has_fence;
      horizon_ = across_blocks ? clock_.launch_start : clock_.block_start;
    }
    if (address % kSize) fail_misaligned(place_, kSize);
  }

  u8* data() const { return region_.data + place_.offset; }
  u8* untracked_data() const {
    return data() + (region_.space == Space::kLocal) * place_.thread * region_.size;
  }
  u8* state() const { return region_.state + place_.offset; }
  Trace* trace() const { return region_.trace_at(region_.begin + place_.offset); }
  u32 pieces(u32 size) const { return ((size - 1) >> region_.piece_shift) + 1; }

  [[gnu::always_inline]] bool all_written(u32 size) const {
    static_assert(kWritten == 1);
    return __builtin_memcmp(state(), "\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1", size) == 0;
  }

  bool any_in_flight() const {
    u64 words[2] = {};
    memcpy(words, state(), kSize);
    return (words[0] | words[1]) & 0x0101010101010101 * kInFlight;
  }

  // Neighbouring pieces mostly have one past, so the verdict on one serves for the next.
  template <class Update>
  [[gnu::always_inline]] void update_traces(u32 size, Update update) {
    Trace *next = trace(), *end = next + pieces(size);
    do {
      Trace before = *next, after = update(before);
      do *next++ = after;
      while (next != end && *next == before);
    } while (next != end);
  }

  [[gnu::always_inline]] void trace_read(Stamp access, u32 size) {
    update_traces(size, [&](Trace past) __attribute__((always_inline)) {
      if (past.write >= clock_.launch_start && access_ == Access::kNonCoherent) {
        fail_race(place_, "a read through the read-only cache of a write", past.write, clock_.block_start);
      }
      if (!clock_.ordered(past.write, access, horizon_)) {
        fail_race(place_, "a read with no barrier after a write", past.write, clock_.block_start);
      }
      return Trace{past.write, clock_.merged(past.read, access, horizon_)};
    });
  }

  [[gnu::always_inline]] void trace_write(Stamp access, const void* value) {
    update_traces(kSize, [&](Trace past) __attribute__((always_inline)) {
      if (!clock_.ordered(past.read, access, horizon_)) {
        fail_race(place_, "a write with no barrier after a read", past.read, clock_.block_start);
      }
      if (clock_.ordered(past.write, access, horizon_)) return Trace{access, past.read};
      // Stores of one value commute, as when many threads raise a flag.
      if (memcmp(data(), value, kSize)) {
        fail_race(place_, "a write with no barrier after a write", past.write, clock_.block_start);
      }
      return Trace{clock_.merged(past.write, access, horizon_), past.read};
    });
  }

  Warp& warp_;
  const Clock clock_;
  const int first_thread_;
  const Access access_;
  u64 addresses_[kLanes];

  // Of the latest lane. The next one is most likely in the same region.
  Region region_ = {};
  Place place_ = {};
  Stamp horizon_ = 0;
};

}  // namespace emulator
