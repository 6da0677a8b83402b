// The scalar types of PTX, including the two 16-bit floats that C++ lacks.
#pragma once

#include <bit>
#include <cstdint>

namespace emulator {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using f32 = float;
using f64 = double;
using std::bit_cast;

// What a GPU gives for every float32 NaN. Code that rounds by adding to the bits trips over it.
constexpr u32 kCanonicalNan = 0x7fffffff;

// Narrows so that a second rounding, to 16 bits, gives what a single rounding would have.
inline f32 round_to_odd(f64 value) {
  f32 nearest = f32(value);
  if (nearest == value || value != value) return nearest;
  bool overshot = __builtin_fabs(nearest) > __builtin_fabs(value);
  return bit_cast<f32>((bit_cast<u32>(nearest) - overshot) | 1);
}

struct bf16 {
  u16 bits;

  bf16() = default;
  explicit bf16(f64 value) : bf16(round_to_odd(value)) {}
  explicit bf16(f32 value) {
    u32 wide = bit_cast<u32>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator f32() const { return bit_cast<f32>(u32(bits) << 16); }
};

struct f16 {
  u16 bits;

  f16() = default;
  explicit f16(f64 value) : f16(round_to_odd(value)) {}
  explicit f16(f32 value) {
    u32 size = bit_cast<u32>(value) & 0x7fffffff;
    u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // The last bit of 0.5f is worth 2^-24, as is that of a subnormal half, so this addition rounds.
    u32 subnormal = bit_cast<u32>(bit_cast<f32>(size) + 0.5f) - bit_cast<u32>(0.5f);
    u32 rounded = size >= bit_cast<u32>(0x1p16f)   ? 0x7c00
                  : size < bit_cast<u32>(0x1p-14f) ? subnormal
                                                   : normal;
    bits = value != value ? 0x7fff : rounded | (bit_cast<u32>(value) >> 16 & 0x8000);
  }
  operator f32() const {
    u32 shifted = u32(bits & 0x7fff) << 13;
    u32 special = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
    return bit_cast<f32>(bit_cast<u32>(bit_cast<f32>(shifted) * 0x1p112f) | special |
                         u32(bits & 0x8000) << 16);
  }
};

// Two 16-bit floats in one register.
template <class Half>
struct Pair {
  Half low, high;
};

}  // namespace emulator
