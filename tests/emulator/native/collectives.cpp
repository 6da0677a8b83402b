// Instructions in which lanes work together. The scheduler has gathered all members before one runs.
#include <cstring>

#include "traffic.h"

namespace emulator {
namespace {

enum Shuffle { kUp, kDown, kButterfly, kIndex };

// Operands: the result, whether its source was in range, the value, the lane or distance, and the
// packed segment mask and clamp. A shuffle orders no memory accesses.
template <Shuffle kMode>
void shuffle(Warp& warp, const Instruction& instruction) {
  const Row &values = warp.rows[instruction.operand[2]], &members = warp.rows[instruction.members];
  const Row &choices = warp.rows[instruction.operand[3]], &limits = warp.rows[instruction.operand[4]];
  Row sources, in_range, result;
  for (int lane = 0; lane < kLanes; ++lane) {
    int b = choices[lane] & 31, segment = limits[lane] >> 8 & 31;
    int first = lane & segment, limit = first | (limits[lane] & 31 & ~segment);
    int source = kMode == kUp          ? lane - b
                 : kMode == kDown      ? lane + b
                 : kMode == kButterfly ? lane ^ b
                                       : first | (b & ~segment);
    in_range[lane] = kMode == kUp ? source >= limit : source <= limit;
    sources[lane] = in_range[lane] ? source : lane;
  }
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = values[sources[lane]];
  // A lane that takes no part gives an undefined value, which is legal so long as nothing uses it.
  for (int lane = 0; lane < kLanes; ++lane) {
    result[lane] = (members[lane] & warp.active) >> sources[lane] & 1 ? result[lane] : kCanonicalNan;
  }
  warp.write(instruction.operand[0], result);
  warp.write(instruction.operand[1], in_range);
}

template <class Verdict>
Handler vote(Verdict) {
  return [](Warp& warp, const Instruction& instruction) {
    Mask ayes = lanes_set(warp.rows[instruction.operand[1]]);
    Row result;
    for (int lane = 0; lane < kLanes; ++lane) {
      Mask voters = warp.rows[instruction.members][lane] & warp.active;
      result[lane] = Verdict{}(ayes & voters, voters);
    }
    warp.write(instruction.operand[0], result);
  };
}

void sync_warp(Warp& warp, const Instruction& instruction) {
  const Row& members = warp.rows[instruction.members];
  if ((members[std::countr_zero(warp.active)] & warp.present) == warp.present) {
    warp.block.history.sync_warp(warp.index);
  } else {
    warp.block.history.sync_some_lanes(warp.index, warp.active, members.lane);
  }
}

// A register of a fragment is an 8x8 tile, in which lane 4r + c holds cells 2c and 2c + 1 of row r.
template <class Half>
void unpack_tile(const Row& fragment, f32 (&tile)[8][8]) {
  Half cells[64];
  memcpy(cells, &fragment, sizeof cells);
  f32 wide[64];
  for (int i = 0; i < 64; ++i) wide[i] = cells[i];
  memcpy(tile, wide, sizeof wide);
}

// D = A B + C, for A of 16 x 8 kSteps and B of 8 kSteps x 8. Operands: D, A, B, C. The tiles of A go down
// and then across, those of B are transposed, and D and C hold one cell of a tile in each register.
template <class Half, int kSteps>
void multiply_accumulate(Warp& warp, const Instruction& instruction) {
  using Eight = f32 __attribute__((vector_size(32)));
  const u32 *d = instruction.operand, *a = d + 4, *b = a + 2 * kSteps, *c = b + kSteps;
  if (warp.block.counter) warp.block.counter->product(warp);

  Eight b_rows[kSteps][8];
  for (int step = 0; step < kSteps; ++step) {
    f32 tile[8][8];
    unpack_tile<Half>(warp.rows[b[step]], tile);
    for (int k = 0; k < 8; ++k) {
      b_rows[step][k] = Eight{tile[0][k], tile[1][k], tile[2][k], tile[3][k],
                              tile[4][k], tile[5][k], tile[6][k], tile[7][k]};
    }
  }

  Row results[4];
  for (int half = 0; half < 2; ++half) {
    Eight sums[8] = {};
    for (int step = 0; step < kSteps; ++step) {
      f32 tile[8][8];
      unpack_tile<Half>(warp.rows[a[2 * step + half]], tile);
      for (int k = 0; k < 8; ++k) {
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) sums[row] += tile[row][k] * b_rows[step][k];
      }
    }
    f32 cells[kLanes][2];
    memcpy(cells, sums, sizeof cells);
    for (int column = 0; column < 2; ++column) {
      const Row& addend = warp.rows[c[2 * half + column]];
      for (int lane = 0; lane < kLanes; ++lane) {
        f32 sum = cells[lane][column] + bit_cast<f32>(addend[lane]);
        results[2 * half + column][lane] = sum != sum ? kCanonicalNan : bit_cast<u32>(sum);
      }
    }
  }
  for (int i = 0; i < 4; ++i) warp.rows[d[i]] = results[i];
}

[[gnu::constructor]] void define_collectives() {
  define({"shfl.up.u32"}, shuffle<kUp>);
  define({"shfl.down.u32"}, shuffle<kDown>);
  define({"shfl.bfly.u32"}, shuffle<kButterfly>);
  define({"shfl.idx.u32"}, shuffle<kIndex>);
  define({"vote.all.pred"}, vote([](Mask ayes, Mask voters) { return ayes == voters; }));
  define({"vote.any.pred"}, vote([](Mask ayes, Mask) { return ayes != 0; }));
  define({"vote.uni.pred"}, vote([](Mask ayes, Mask voters) { return ayes == 0 || ayes == voters; }));
  define({"vote.ballot.u32"}, vote([](Mask ayes, Mask) { return ayes; }));
  define({"bar.warp"}, sync_warp);
  define({"activemask.u32"}, [](Warp& warp, const Instruction& instruction) {
    warp.write(instruction.operand[0], Row::of(warp.active));
  });
  define({"trap"}, [](Warp& warp, const Instruction&) {
    fail("trap", warp.thread(std::countr_zero(warp.active)), "the kernel stopped itself");
  });

  // The assembler puts these two on either side of the barrier of a bar.red.
  define({"bar.vote"}, [](Warp& warp, const Instruction& instruction) {
    warp.block.votes += std::popcount(lanes_set(warp.rows[instruction.operand[0]]) & warp.active);
  });
  define({"bar.count"}, [](Warp& warp, const Instruction& instruction) {
    warp.write(instruction.operand[0], Row::of(warp.block.votes_at_barrier));
  });

  define({"mma.m16n8k16.row.col.f32.bf16.bf16.f32"}, multiply_accumulate<bf16, 2>);
  define({"mma.m16n8k16.row.col.f32.f16.f16.f32"}, multiply_accumulate<f16, 2>);
  define({"mma.m16n8k8.row.col.f32.bf16.bf16.f32"}, multiply_accumulate<bf16, 1>);
  define({"mma.m16n8k8.row.col.f32.f16.f16.f32"}, multiply_accumulate<f16, 1>);
}

}  // namespace
}  // namespace emulator
