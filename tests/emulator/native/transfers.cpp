// Instructions that touch memory: ld, st, atom, cp.async and ldmatrix.
#include "access.h"

namespace emulator {
namespace {

// A 64-bit element moves as two 32-bit ones.
template <class T, int kCount>
void load(Warp& warp, const Instruction& instruction) {
  Accessor<sizeof(T) * kCount> memory(warp, instruction);
  memory.count(warp.active, kRead);
  T values[kCount];
  if (memory.is_broadcast()) {
    memcpy(values, memory.read(std::countr_zero(warp.active), kWarp), sizeof values);
    for (int i = 0; i < kCount; ++i) warp.write(instruction.operand[1 + i], Row::of(values[i]));
    return;
  }
  Row* results[kCount];
  for (int i = 0; i < kCount; ++i) results[i] = &warp.rows[instruction.operand[1 + i]];
  for (int lane : Lanes{warp.active}) {
    memcpy(values, memory.read(lane), sizeof values);
    for (int i = 0; i < kCount; ++i) (*results[i])[lane] = values[i];
  }
}

template <class T, int kCount>
void store(Warp& warp, const Instruction& instruction) {
  Accessor<sizeof(T) * kCount> memory(warp, instruction);
  memory.count(warp.active, kWrite);
  for (int lane : Lanes{warp.active}) {
    T values[kCount];
    for (int i = 0; i < kCount; ++i) values[i] = warp.rows[instruction.operand[1 + i]][lane];
    memory.write(lane, values);
  }
}

template <class T, int kCount>
void define_vector(const char* type, const char* count) {
  define({"ld", count, type}, load<T, kCount>);
  if constexpr (std::is_unsigned_v<T>) define({"st", count, type}, store<T, kCount>);
}

template <class T>
void define_vectors(const char* type) {
  define_vector<T, 1>(type, "v1");
  define_vector<T, 2>(type, "v2");
  define_vector<T, 4>(type, "v4");
}

// Operands: the address, the old value, then the operation's one or two arguments.
template <class T>
void apply_atomically(Warp& warp, const Instruction& instruction, T (*operation)(T, T, T)) {
  constexpr u32 kRows = sizeof(T) / 4;
  Accessor<sizeof(T)> memory(warp, instruction);
  memory.count(warp.active, kWrite);
  for (int turn = 0; turn < kLanes; ++turn) {
    int lane = warp.block.launch.lane_order[turn];
    if (!(warp.active >> lane & 1)) continue;
    struct Words {
      u32 word[kRows];
    } old, first, second;
    memcpy(&old, memory.read(lane), sizeof old);
    for (u32 i = 0; i < kRows; ++i) {
      first.word[i] = warp.rows[instruction.operand[2] + i][lane];
      second.word[i] = warp.rows[instruction.operand[3] + i][lane];
      warp.rows[instruction.operand[1] + i][lane] = old.word[i];
    }
    T updated = operation(bit_cast<T>(old), bit_cast<T>(first), bit_cast<T>(second));
    memory.write(lane, &updated);
  }
}

template <class T, class Operation>
void define_atomic(const char* name, const char* type, Operation) {
  define({"atom", name, type}, [](Warp& warp, const Instruction& instruction) {
    apply_atomically<T>(warp, instruction, Operation{});
  });
}

template <class T>
void define_atomics(const char* type) {
  define_atomic<T>("add", type, [](T old, T value, T) { return old + value; });
  if constexpr (std::is_integral_v<T>) {
    define_atomic<T>("min", type, [](T old, T value, T) { return std::min(old, value); });
    define_atomic<T>("max", type, [](T old, T value, T) { return std::max(old, value); });
  }
  if constexpr (std::is_unsigned_v<T>) {
    define_atomic<T>("and", type, [](T old, T value, T) { return old & value; });
    define_atomic<T>("or", type, [](T old, T value, T) { return old | value; });
    define_atomic<T>("xor", type, [](T old, T value, T) { return old ^ value; });
    define_atomic<T>("inc", type, [](T old, T limit, T) { return old >= limit ? 0 : old + 1; });
    define_atomic<T>("exch", type, [](T, T value, T) { return value; });
    define_atomic<T>("cas", type, [](T old, T expected, T value) { return old == expected ? value : old; });
  }
}

// Operands: the target, the source, and how many bytes come from the source. The rest are zero.
template <u32 kSize>
void copy_async(Warp& warp, const Instruction& instruction) {
  Accessor<kSize> target(warp, instruction);
  Accessor<kSize> source(warp, instruction.operand[1], true, 0, Access::kPlain);
  source.count(warp.active & lanes_set(warp.rows[instruction.operand[2]]), kRead);
  target.count(warp.active, kWrite);
  for (int lane : Lanes{warp.active}) {
    u32 size = warp.rows[instruction.operand[2]][lane];
    if (size > kSize) fail("illegal instruction", warp.thread(lane), "src-size %u exceeds %u", size, kSize);
    u8 bytes[kSize] = {};
    if (size == kSize) {
      memcpy(bytes, source.read(lane), kSize);
    } else if (size) {
      memcpy(bytes, source.read(lane, kThread, size), size);
    }
    target.write(lane, bytes);
    warp.pending[lane].push_back(target.hold(warp.committed_groups[lane]));
  }
}

void commit_group(Warp& warp, const Instruction&) {
  for (int lane : Lanes{warp.active}) ++warp.committed_groups[lane];
}

// A copy counts as written at the wait, so other threads still need a barrier after it.
void wait_group(Warp& warp, const Instruction& instruction) {
  for (int lane : Lanes{warp.active}) {
    u32 may_remain = warp.rows[instruction.operand[0]][lane];
    std::erase_if(warp.pending[lane], [&](const PendingCopy& copy) {
      if (copy.group + may_remain >= warp.committed_groups[lane]) return false;
      memset(copy.state, kWritten, copy.size);
      for (u32 i = 0; i < copy.pieces; ++i)
        copy.traces[i].write = warp.block.history.clock().stamp(warp.thread(lane));
      return true;
    });
  }
}

// Lanes 8m to 8m + 7 name the rows of matrix m. Lane 4r + c receives cells 2c and 2c + 1 of its row r.
template <int kMatrices, bool kTransposed>
void load_matrix(Warp& warp, const Instruction& instruction) {
  Accessor<16> memory(warp, instruction);
  memory.count(kAllLanes >> (kLanes - 8 * kMatrices), kRead);
  u16 cells[kMatrices][8][8];
  for (int lane = 0; lane < 8 * kMatrices; ++lane)
    memcpy(cells[lane / 8][lane % 8], memory.read(lane, kWarp), 16);
  for (int m = 0; m < kMatrices; ++m) {
    auto cell = [&](int row, int column) -> u32 {
      return kTransposed ? cells[m][column][row] : cells[m][row][column];
    };
    Row& result = warp.rows[instruction.operand[1 + m]];
    for (int row = 0; row < 8; ++row) {
      for (int c = 0; c < 4; ++c) result[4 * row + c] = cell(row, 2 * c) | cell(row, 2 * c + 1) << 16;
    }
  }
}

[[gnu::constructor]] void define_transfers() {
  define_vectors<u8>("u8");
  define_vectors<s8>("s8");
  define_vectors<u16>("u16");
  define_vectors<s16>("s16");
  define_vectors<u32>("u32");
  define_atomics<u32>("u32");
  define_atomics<s32>("s32");
  define_atomics<u64>("u64");
  define_atomics<s64>("s64");
  define_atomics<f32>("f32");
  define_atomics<f64>("f64");
  define({"cp.async.ca.4"}, copy_async<4>);
  define({"cp.async.ca.8"}, copy_async<8>);
  define({"cp.async.ca.16"}, copy_async<16>);
  define({"cp.async.cg.16"}, copy_async<16>);
  define({"cp.async.commit_group"}, commit_group);
  define({"cp.async.wait_group"}, wait_group);
  define({"ldmatrix.m8n8.x1.u16"}, load_matrix<1, false>);
  define({"ldmatrix.m8n8.x2.u16"}, load_matrix<2, false>);
  define({"ldmatrix.m8n8.x4.u16"}, load_matrix<4, false>);
  define({"ldmatrix.m8n8.x1.trans.u16"}, load_matrix<1, true>);
  define({"ldmatrix.m8n8.x2.trans.u16"}, load_matrix<2, true>);
  define({"ldmatrix.m8n8.x4.trans.u16"}, load_matrix<4, true>);
}

}  // namespace
}  // namespace emulator
