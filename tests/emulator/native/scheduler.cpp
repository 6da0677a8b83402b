// Runs a launch: one block at a time, and in it one warp at a time from barrier to barrier.
//
// Lanes that branch apart form groups. The group furthest behind runs first, and groups merge when they
// meet, so a warp is soon whole again. A group waits at a collective until all its members are there.
#include <cfenv>
#include <memory>

#include "touches.h"

namespace emulator {
namespace {

// The first rows of every program, in the order of layout.SPECIAL_REGISTERS.
enum SpecialRow {
  kTid = 0,
  kCtaid = 3,
  kNtid = 6,
  kNctaid = 9,
  kLaneId = 12,
  kWarpId,
  kLanesBelow,
  kDynamicShared
};

constexpr u32 kNowhere = ~u32(0);
constexpr u64 kBranchLimit = 50'000'000;  // a block; far beyond what a test has time for

struct Group {
  u32 pc;
  Mask lanes;
  bool waiting = false;
};

class WarpRunner {
 public:
  Warp warp;
  std::vector<Group> groups = {};
  u32 pc = 0;

  void start() {
    groups.assign(1, {0, warp.present});
    for (int lane = 0; lane < kLanes; ++lane) warp.pending[lane].clear();
  }

  // Runs until every lane has exited or is waiting.
  void run(u64& branches) {
    while (take_hindmost_group()) run_active_lanes(branches);
  }

 private:
  bool take_hindmost_group() {
    u32 hindmost = kNowhere;
    for (const Group& group : groups) {
      if (!group.waiting) hindmost = std::min(hindmost, group.pc);
    }
    if (hindmost == kNowhere) return false;
    pc = hindmost;
    warp.active = 0;
    std::erase_if(groups, [&](const Group& group) {
      if (group.pc == pc) warp.active |= group.lanes;
      return group.pc == pc;
    });
    return true;
  }

  void run_active_lanes(u64& branches) {
    u32 meeting = kNowhere;
    for (const Group& group : groups) {
      if (group.pc > pc) meeting = std::min(meeting, group.pc);
    }

    const Instruction* code = warp.block.launch.program->code;
    while (pc != meeting) {
      const Instruction& instruction = code[pc];
      if (instruction.control == Control::kPlain) [[likely]] {
        instruction.run(warp, instruction);
        ++pc;
        continue;
      }
      switch (instruction.control) {
        case Control::kBranchIf:
        case Control::kBranchUnless: {
          if (++branches > kBranchLimit) fail("endless loop", first_thread(), "the block never finishes");
          Mask set = lanes_set(warp.rows[instruction.operand[0]]);
          Mask taken = warp.active & (instruction.control == Control::kBranchIf ? set : ~set);
          if (!taken) break;
          if (taken == warp.active && groups.empty()) {
            pc = instruction.offset;
            continue;
          }
          groups.push_back({u32(instruction.offset), taken});
          if (taken != warp.active) groups.push_back({pc + 1, warp.active & ~taken});
          return;
        }
        case Control::kCollective:
        case Control::kMatrix:
          if (!members_are_here(instruction)) return groups.push_back({pc, warp.active, true});
          instruction.run(warp, instruction);
          break;
        case Control::kBarrier: return groups.push_back({pc, warp.active, true});
        case Control::kRounded: run_rounded(instruction); break;
        default: return;
      }
      ++pc;
    }
    groups.push_back({pc, warp.active});
  }

  bool members_are_here(const Instruction& instruction) const {
    const Row& members = warp.rows[instruction.members];
    Mask awaited = 0, strangers = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      awaited |= members[lane] & -(warp.active >> lane & 1);
      strangers |= ~members[lane] & warp.active & Mask(1) << lane;
    }
    if (strangers) {
      fail("divergent collective", warp.thread(std::countr_zero(strangers)),
           "it is not in its own member mask");
    }
    // Matrix instructions need 32 lanes, even in a warp that has fewer.
    return !(awaited & ~warp.active & (instruction.control == Control::kMatrix ? kAllLanes : warp.present));
  }

  void run_rounded(const Instruction& instruction) {
    constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    fesetround(kModes[int(instruction.rounding)]);
    instruction.run(warp, instruction);
    fesetround(FE_TONEAREST);
  }

  int first_thread() const { return warp.thread(std::countr_zero(warp.active)); }
};

class BlockRunner {
 public:
  BlockRunner(const Launch& launch, History& history, TrafficCounter* counter, Touches* touches)
      : block_{launch, history, {launch, history}, counter, touches} {
    u32 threads = launch.block[0] * launch.block[1] * launch.block[2];
    u32 warps = (threads + kLanes - 1) / kLanes, rows = launch.program->row_count;
    static std::vector<Row>
        register_file;  // kept, because faulting its pages in costs more than a small launch
    if (register_file.size() < u64(warps) * rows) register_file.resize(u64(warps) * rows);
    runners_.reserve(warps);
    for (u32 index = 0; index < warps; ++index) {
      u32 missing = std::max(threads, kLanes * (index + 1)) - threads;
      runners_.push_back({Warp{block_, &register_file[u64(index) * rows], index, kAllLanes >> missing}});
      set_fixed_rows(runners_.back().warp);
    }
  }

  void run(u64 index) {
    try {
      start(index);
      u64 branches = 0;
      do {
        for (u32 turn = 0; turn < runners_.size(); ++turn) {
          current_ = &runners_[block_.launch.warp_order[turn]];
          current_->run(branches);
        }
      } while (pass_barrier());
    } catch (Fault& fault) {
      fault.block = index;
      fault.instruction = current_->pc;
      throw;
    }
  }

 private:
  void set_fixed_rows(Warp& warp) {
    const Launch& launch = block_.launch;
    const Program& program = *launch.program;
    for (u32 i = 0; i < program.constant_count; ++i) {
      warp.rows[program.constants[i].row] = Row::of(program.constants[i].value);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (u32 axis = 0, rest = warp.thread(lane); axis < 3; rest /= launch.block[axis++]) {
        warp.rows[kTid + axis][lane] = rest % launch.block[axis];
        warp.rows[kNtid + axis][lane] = launch.block[axis];
        warp.rows[kNctaid + axis][lane] = launch.grid[axis];
      }
      warp.rows[kLaneId][lane] = lane;
      warp.rows[kLanesBelow][lane] = (Mask(1) << lane) - 1;
    }
    warp.rows[kWarpId] = Row::of(warp.index);
    warp.rows[kDynamicShared] = Row::of(launch.dynamic_shared_bytes);
  }

  void start(u64 index) {
    block_.history.begin_block();
    block_.memory.begin_block();
    for (int axis = 0; axis < 3; index /= block_.launch.grid[axis++]) {
      for (WarpRunner& runner : runners_)
        runner.warp.rows[kCtaid + axis] = Row::of(index % block_.launch.grid[axis]);
    }
    for (WarpRunner& runner : runners_) runner.start();
  }

  // With no lane able to run, either all have exited or all must be at one barrier.
  bool pass_barrier() {
    u32 barrier = kNowhere;
    for (WarpRunner& runner : runners_) {
      for (const Group& group : runner.groups) {
        if (block_.launch.program->code[group.pc].control != Control::kBarrier) {
          Mask members =
              runner.warp.rows[block_.launch.program->code[group.pc].members][std::countr_zero(group.lanes)];
          fail_absent("divergent collective", runner, group.pc, members & ~group.lanes);
        }
        barrier = std::min(barrier, group.pc);
      }
    }
    if (barrier == kNowhere) return false;

    for (WarpRunner& runner : runners_) {
      Mask absent = runner.warp.present;
      for (const Group& group : runner.groups) absent &= group.pc == barrier ? ~group.lanes : kAllLanes;
      if (absent) fail_absent("divergent barrier", runner, barrier, absent);
      runner.groups.assign(1, {barrier + 1, runner.warp.present});
    }
    block_.history.sync_block();
    block_.votes_at_barrier = block_.votes;
    block_.votes = 0;
    return true;
  }

  [[noreturn]] void fail_absent(const char* kind, WarpRunner& runner, u32 pc, Mask absent) {
    int lane = std::countr_zero(absent) % kLanes;
    const char* reason = runner.warp.present >> lane & 1 ? "has exited" : "does not exist";
    for (const Group& group : runner.groups) {
      if (group.lanes >> lane & 1) reason = "is waiting elsewhere";
    }
    (current_ = &runner)->pc = pc;
    fail(kind, runner.warp.thread(lane), "others wait for this thread, which %s", reason);
  }

  Block block_;
  std::vector<WarpRunner> runners_;
  WarpRunner* current_ = nullptr;
};

}  // namespace

EXPORT const Fault* emulator_launch(const Launch* launch) {
  static Touches touches;
  touches.clear();
  const Fault* fault = reporting([&] {
    static History history;
    history.begin_launch();
    auto counter = launch->traffic ? std::make_unique<TrafficCounter>(*launch->traffic) : nullptr;
    BlockRunner runner(*launch, history, counter.get(), launch->touched ? &touches : nullptr);
    for (u64 i = 0; i < launch->block_count; ++i) runner.run(launch->blocks[i]);
  });
  if (launch->touched) *launch->touched = touches.report();  // after a fault too, which a race may explain
  return fault;
}

}  // namespace emulator
