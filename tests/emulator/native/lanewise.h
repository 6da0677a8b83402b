// Turns a function of scalars into the handler of an instruction that applies it in every lane.
#pragma once

#include <utility>

#include "machine.h"

namespace emulator {

template <class T>
constexpr const char* kName = nullptr;
template <>
inline constexpr const char* kName<bool> = "pred";
template <>
inline constexpr const char* kName<u8> = "u8";
template <>
inline constexpr const char* kName<s8> = "s8";
template <>
inline constexpr const char* kName<u16> = "u16";
template <>
inline constexpr const char* kName<s16> = "s16";
template <>
inline constexpr const char* kName<u32> = "u32";
template <>
inline constexpr const char* kName<s32> = "s32";
template <>
inline constexpr const char* kName<u64> = "u64";
template <>
inline constexpr const char* kName<s64> = "s64";
template <>
inline constexpr const char* kName<f32> = "f32";
template <>
inline constexpr const char* kName<f64> = "f64";
template <>
inline constexpr const char* kName<f16> = "f16";
template <>
inline constexpr const char* kName<bf16> = "bf16";
template <>
inline constexpr const char* kName<Pair<f16>> = "f16x2";
template <>
inline constexpr const char* kName<Pair<bf16>> = "bf16x2";

template <class T>
[[gnu::always_inline]] inline T read_lane(const Row* rows, int lane) {
  if constexpr (sizeof(T) == 8) {
    return bit_cast<T>(rows[0][lane] | u64(rows[1][lane]) << 32);
  } else if constexpr (std::is_integral_v<T>) {
    return T(rows[0][lane]);
  } else if constexpr (sizeof(T) == 2) {
    return bit_cast<T>(u16(rows[0][lane]));
  } else {
    return bit_cast<T>(rows[0][lane]);
  }
}

template <class T>
[[gnu::always_inline]] inline void write_lane(Row* rows, int lane, T value) {
  if constexpr (sizeof(T) == 8) {
    rows[0][lane] = bit_cast<u64>(value);
    rows[1][lane] = bit_cast<u64>(value) >> 32;
  } else if constexpr (std::is_integral_v<T>) {
    rows[0][lane] = value;
  } else if constexpr (std::is_same_v<T, f32>) {
    rows[0][lane] = value != value ? kCanonicalNan : bit_cast<u32>(value);
  } else if constexpr (sizeof(T) == 2) {
    rows[0][lane] = value.bits;
  } else {
    rows[0][lane] = value.low.bits | u32(value.high.bits) << 16;
  }
}

// Inactive lanes are computed too and then dropped, so a function must accept any bits.
template <class Function, class Result, class... Arguments, size_t... kIndex>
Handler make_lanewise(Result (Function::*)(Arguments...) const, std::index_sequence<kIndex...>) {
  return [](Warp& warp, const Instruction& instruction) {
    const Row* sources[] = {warp.rows + instruction.operand[1 + kIndex]...};
    Row result[sizeof(Result) == 8 ? 2 : 1];
    for (int lane = 0; lane < kLanes; ++lane) {
      write_lane(result, lane, Function{}(read_lane<Arguments>(sources[kIndex], lane)...));
    }
    warp.write(instruction.operand[0], result[0]);
    if constexpr (sizeof(Result) == 8) warp.write(instruction.operand[0] + 1, result[1]);
  };
}

template <class Function, class Result, class... Arguments>
auto argument_indices(Result (Function::*)(Arguments...) const) {
  return std::index_sequence_for<Arguments...>{};
}

template <class Function>
Handler lanewise(Function) {
  return make_lanewise(&Function::operator(), argument_indices(&Function::operator()));
}

// Defines the instruction `name.type`, where T gives the type.
template <class T, class Function>
void operation(const char* name, Function function) {
  define({name, kName<T>}, lanewise(function));
}

}  // namespace emulator
