// The checks that every memory access of a kernel goes through.
#pragma once

#include <cstring>

#include "machine.h"

namespace emulator {

// The accesses of one instruction, of kSize bytes a lane.
template <u32 kSize>
class Accessor {
 public:
  Accessor(Warp& warp, const Instruction& instruction)
      : Accessor(warp, instruction.operand[0], instruction.wide_address, instruction.offset, instruction.access) {}

  Accessor(Warp& warp, u32 row, bool wide, s64 offset, Access access)
      : warp_(warp), history_(warp.block.history), base_(warp.rows + row), offset_(offset), wide_(wide),
        access_(access) {}

  // Checks a read of the first `size` bytes at the lane's address, and returns them.
  [[gnu::always_inline]] const u8* read(int lane, Scope scope = kThread, u32 size = kSize) {
    locate(lane, size);
    if (!region_.state) return data();
    if (!all_states_are(kWritten, size)) fail_unready(size);
    if (access_ == Access::kVolatile) return data();

    Stamp access = history_.stamp(thread_, scope);
    update_traces(size, [&](Trace trace) {
      bool stale = access_ == Access::kNonCoherent && trace.write >= history_.launch_start;
      if (stale || !history_.ordered(trace.write, access, horizon_)) fail_race("reads", "wrote", trace.write);
      return Trace{trace.write, history_.merged(trace.read, access, horizon_)};
    });
    return data();
  }

  [[gnu::always_inline]] void write(int lane, const void* value) {
    locate(lane, kSize);
    if (region_.space == Space::kReadOnly) fail("out of bounds", thread_, "%s is read-only", region_.name);
    if (region_.state) {
      if (region_.space == Space::kShared && any_in_flight()) fail_unready(kSize);
      if (access_ != Access::kVolatile) trace_write(value);
      memset(state(), kWritten, kSize);
    }
    memcpy(data(), value, kSize);
  }

  // Puts the bytes just written out of reach until their thread waits for `group`.
  PendingCopy hold(u32 group) {
    memset(state(), kInFlight, kSize);
    return {state(), region_.trace_at(address_), kSize, pieces(kSize), group};
  }

 private:
  [[gnu::always_inline]] void locate(int lane, u32 size) {
    thread_ = warp_.thread(lane);
    // A 32-bit address wraps around inside the window that the offset's upper half selects.
    address_ = wide_ ? (base_[0][lane] | u64(base_[1][lane]) << 32) + offset_
                     : (offset_ & ~s64(0xffffffff)) | u32(base_[0][lane] + offset_);
    u64 offset = address_ - region_.begin;
    if (offset >= region_.size || size > region_.size - offset) [[unlikely]] {
      region_ = warp_.block.memory.find(address_, size, thread_);
      // Blocks may talk through global memory after a fence, in ways that stamps cannot follow.
      bool across_blocks = region_.space == Space::kGlobal && !warp_.block.launch.program->has_fence;
      horizon_ = across_blocks ? history_.launch_start : history_.block_start;
    }
    if (address_ % kSize) {
      fail("misaligned access", thread_, "%u bytes at offset %lu of %s, an address that is %lu modulo %u", kSize,
           this->offset(), region_.name, address_ % kSize, kSize);
    }
  }

  u64 offset() const { return address_ - region_.begin; }
  u8* state() const { return region_.state + offset(); }
  u8* data() const {
    return region_.data + offset() + (region_.space == Space::kLocal ? thread_ * region_.size : 0);
  }
  u32 pieces(u32 size) const { return ((size - 1) >> region_.piece_shift) + 1; }

  bool all_states_are(ByteState wanted, u32 size) const {
    u8 expected[kSize];
    memset(expected, wanted, kSize);
    return memcmp(state(), expected, size) == 0;
  }

  bool any_in_flight() const {
    u64 words[2] = {};
    memcpy(words, state(), kSize);
    return (words[0] | words[1]) & 0x0101010101010101 * kInFlight;
  }

  // Neighbouring pieces mostly have one past, so the verdict on one serves for the next.
  template <class Update>
  [[gnu::always_inline]] void update_traces(u32 size, Update update) {
    Trace* trace = region_.trace_at(address_);
    Trace* end = trace + pieces(size);
    do {
      Trace before = *trace, after = update(before);
      do *trace++ = after;
      while (trace != end && *trace == before);
    } while (trace != end);
  }

  [[gnu::always_inline]] void trace_write(const void* value) {
    Stamp access = history_.stamp(thread_);
    update_traces(kSize, [&](Trace trace) {
      if (!history_.ordered(trace.read, access, horizon_)) fail_race("writes", "read", trace.read);
      if (history_.ordered(trace.write, access, horizon_)) return Trace{access, trace.read};
      // Stores of one value commute, as when many threads raise a flag.
      if (memcmp(data(), value, kSize)) fail_race("writes", "wrote", trace.write);
      return Trace{history_.merged(trace.write, access, horizon_), trace.read};
    });
  }

  [[noreturn, gnu::noinline]] void fail_unready(u32 size) const {
    if (memchr(state(), kInFlight, size)) {
      fail("async copy not awaited", thread_, "offset %lu of %s is the target of a cp.async still in flight",
           offset(), region_.name);
    }
    fail("unwritten memory", thread_, "%u bytes at offset %lu of %s include some never written", size, offset(),
         region_.name);
  }

  [[noreturn, gnu::noinline]] void fail_race(const char* does, const char* did, Stamp earlier) const {
    char who[48];
    if (earlier < history_.block_start || scope_of(earlier) == kGrid) {
      snprintf(who, sizeof who, "another block");
    } else {
      snprintf(who, sizeof who, "thread %u%s", thread_of(earlier), scope_of(earlier) ? " and others" : "");
    }
    fail(region_.space == Space::kShared ? "shared-memory race" : "global-memory race", thread_,
         "it %s offset %lu of %s, which %s %s, %s", does, offset(), region_.name, who, did,
         access_ == Access::kNonCoherent ? "through the read-only cache" : "with no barrier between");
  }

  Warp& warp_;
  const History& history_;
  const Row* base_;
  s64 offset_;
  bool wide_;
  Access access_;

  // Of the latest lane. The next one is most likely in the same region.
  Region region_ = {};
  Stamp horizon_ = 0;
  u64 address_ = 0;
  int thread_ = 0;
};

}  // namespace emulator
