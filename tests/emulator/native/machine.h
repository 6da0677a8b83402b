// The machine that kernels run on. It interprets one instruction for 32 lanes at a time, which the
// host's vector unit makes about as fast as compiled scalar code, with nothing to compile for a kernel.
#pragma once

#include <vector>

#include "races.h"

namespace emulator {

constexpr int kLanes = 32;
using Mask = u32;  // one bit a lane
constexpr Mask kAllLanes = ~Mask(0);
constexpr int kTagShift = 48;  // layout.TAG_SHIFT
constexpr u64 kSharedTag = 0x7ff1;  // layout.WINDOWS, in which the other windows follow it

// 32 bits for each lane. A 64-bit register is two rows, low half first. Constants are rows too.
struct alignas(64) Row {
  u32 lane[kLanes];
  u32& operator[](int index) { return lane[index]; }
  u32 operator[](int index) const { return lane[index]; }

  static Row of(u32 value) {
    Row row;
    std::fill_n(row.lane, kLanes, value);
    return row;
  }
};

struct Warp;
struct Instruction;
struct Traffic;
class TrafficCounter;
struct Touched;
class Touches;
using Handler = void (*)(Warp&, const Instruction&);

// The types from here to Launch are mirrored in library.py.

enum class Control : u8 { kPlain, kRounded, kBranchIf, kBranchUnless, kExit, kBarrier, kCollective, kMatrix };
enum class Rounding : u8 { kNearest, kZero, kDown, kUp };
enum class Access : u8 { kPlain, kNonCoherent, kVolatile };

struct Instruction {
  Handler run;
  s64 offset;  // added to the address, or the target of a branch
  Control control;
  Rounding rounding;
  Access access;
  bool wide_address;
  u32 members;      // the row with a collective's member mask
  u32 operand[14];  // rows: results first, except that an address comes before all else
};

enum class Space : u32 { kGlobal, kShared, kLocal, kReadOnly };

// A range of generic addresses that a kernel may touch. See layout.py for how addresses are made.
struct Range {
  u64 begin, size;
  u8* data;  // null for shared and local memory, which the launch provides
  const char* name;
  Space space;
};

struct Constant {
  u32 row, value;
};

struct Program {
  const Instruction* code;
  const Constant* constants;
  u32 constant_count, row_count;
  u32 narrowest_global_store, narrowest_shared_store;  // bytes; races are tracked in pieces of this size
  bool has_fence;
};

struct Launch {
  const Program* program;
  const Range* ranges;
  const u64* blocks;  // linear indices, in the order to run them
  const u32* warp_order;
  const u32* lane_order;
  u64 range_count, block_count;
  u32 grid[3], block[3];
  u32 dynamic_shared_bytes;
  Traffic* traffic;  // null unless the launch is counted
  Touched* touched;  // null unless the launch may race with another stream
};

struct Region : Range {
  u8* state = nullptr;  // null where reads need no earlier write and cannot race
  Trace* traces = nullptr;
  u32 piece_shift = 0;

  Trace* trace_at(u64 address) const { return traces + ((address >> piece_shift) - (begin >> piece_shift)); }
};

// Everything that one launch may touch.
class AddressSpace {
 public:
  AddressSpace(const Launch& launch, History& history);
  void begin_block();

  // The region that holds all `size` bytes at `address`. There is a fault if none does.
  const Region& find(u64 address, u32 size, int thread);

 private:
  Trace* take_traces(u64 size, u32 shift) { return history_.take_traces((size >> shift) + 2); }
  void share_traces_between_overlapping_arrays();

  History& history_;
  u32 global_shift_;
  std::vector<Region> regions_;
  std::vector<std::vector<u8>> storage_;
};

// A cp.async that its thread has not waited for.
struct PendingCopy {
  u8* state;
  Trace* traces;
  u32 size, pieces, group;
};

struct Block {
  const Launch& launch;
  History& history;
  AddressSpace memory;
  TrafficCounter* counter;  // or null
  Touches* touches;         // or null
  u32 votes = 0, votes_at_barrier = 0;  // for bar.red
};

struct Warp {
  Block& block;
  Row* rows;
  u32 index;
  Mask present;  // the last warp of a block may be short
  Mask active = 0;
  std::vector<PendingCopy> pending[kLanes] = {};
  u32 committed_groups[kLanes] = {};

  int thread(int lane) const { return kLanes * index + lane; }

  void write(u32 row, const Row& values) {
    if (active == kAllLanes) {
      rows[row] = values;
    } else {
      write_active(row, values);
    }
  }
  void write_active(u32 row, const Row& values);
};

// The lanes of a mask as a range, lowest first.
struct Lanes {
  Mask left;

  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  int operator*() const { return std::countr_zero(left); }
  void operator++() { left &= left - 1; }
  bool operator==(const Lanes&) const = default;
};

// The lanes whose value is not zero.
Mask lanes_set(const Row& row);

// Names a handler for the assembler: the parts, joined by dots.
void define(std::initializer_list<const char*> parts, Handler handler);

}  // namespace emulator
