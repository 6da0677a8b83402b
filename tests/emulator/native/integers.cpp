// Integer, bit and predicate instructions. The assembler spells the untyped .bN as .uN.
#include "lanewise.h"

namespace emulator {
namespace {

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

// Instructions whose bits do not depend on the sign.
template <class Unsigned, class Function>
void either_sign(const char* name, Function function) {
  operation<Unsigned>(name, function);
  operation<std::make_signed_t<Unsigned>>(name, function);
}

template <class T>
void define_logic() {
  operation<T>("and", [](T a, T b) -> T { return a & b; });
  operation<T>("or", [](T a, T b) -> T { return a | b; });
  operation<T>("xor", [](T a, T b) -> T { return a ^ b; });
}

template <class T>
void define_modular() {
  define_logic<T>();
  operation<T>("not", [](T a) -> T { return ~a; });
  operation<T>("shl", [](T a, u32 by) -> T { return by < kBits<T> ? a << by : 0; });
  either_sign<T>("neg", [](T a) -> T { return -a; });
  either_sign<T>("add", [](T a, T b) -> T { return a + b; });
  either_sign<T>("sub", [](T a, T b) -> T { return a - b; });
  either_sign<T>("mul.lo", [](T a, T b) -> T { return a * b; });
  either_sign<T>("mad.lo", [](T a, T b, T c) -> T { return a * b + c; });
  either_sign<T>("setp.eq", [](T a, T b) { return a == b; });
  either_sign<T>("setp.ne", [](T a, T b) { return a != b; });
}

// PTX leaves division by zero to the machine, and NVIDIA's give all ones.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return T(-1);
  return std::is_signed_v<T> && b == T(-1) ? -a : a / b;
}

template <class T, class Wide>
void define_ordered() {
  operation<T>("setp.lt", [](T a, T b) { return a < b; });
  operation<T>("setp.le", [](T a, T b) { return a <= b; });
  operation<T>("setp.gt", [](T a, T b) { return a > b; });
  operation<T>("setp.ge", [](T a, T b) { return a >= b; });
  operation<T>("min", [](T a, T b) { return a < b ? a : b; });
  operation<T>("max", [](T a, T b) { return a > b ? a : b; });
  operation<T>("div", [](T a, T b) { return quotient(a, b); });
  operation<T>("rem", [](T a, T b) -> T { return b ? a - quotient(a, b) * b : T(-1); });
  operation<T>("mul.hi", [](T a, T b) -> T { return Wide(a) * b >> kBits<T>; });
  operation<T>("mad.hi", [](T a, T b, T c) -> T { return (Wide(a) * b >> kBits<T>)+c; });
  if constexpr (sizeof(T) < 8) {
    operation<T>("mul.wide", [](T a, T b) -> Wide { return Wide(a) * b; });
    operation<T>("mad.wide", [](T a, T b, Wide c) -> Wide { return Wide(a) * b + c; });
  }
  if constexpr (std::is_signed_v<T>) {
    operation<T>("abs", [](T a) -> T { return a < 0 ? -a : a; });
    operation<T>("shr", [](T a, u32 by) -> T { return a >> (by < kBits<T> ? by : kBits<T> - 1); });
  } else {
    operation<T>("shr", [](T a, u32 by) -> T { return by < kBits<T> ? a >> by : 0; });
  }
}

template <class T>
T low_bits(u32 count) {
  return count < kBits<T> ? (T(1) << count) - 1 : ~T(0);
}

template <class T>
void define_bit_fields() {
  using Signed = std::make_signed_t<T>;
  operation<T>("popc", [](T a) -> u32 { return std::popcount(a); });
  operation<T>("clz", [](T a) -> u32 { return std::countl_zero(a); });
  operation<T>("bfind", [](T a) -> u32 { return kBits<T> - 1 - std::countl_zero(a); });
  operation<T>("bfind.shiftamt", [](T a) -> u32 { return a ? std::countl_zero(a) : -1; });
  operation<T>("brev", [](T a) {
    T reversed = 0;
    for (; a; a &= a - 1) reversed |= T(1) << (kBits<T> - 1 - std::countr_zero(a));
    return reversed;
  });
  operation<T>("bfe", [](T a, u8 start, u8 length) -> T {
    return start < kBits<T> ? a >> start & low_bits<T>(length) : 0;
  });
  operation<Signed>("bfe", [](Signed a, u8 start, u8 length) -> T {
    if (length == 0) return 0;
    T field = a >> std::min<u32>(start, kBits<T> - 1), mask = low_bits<T>(length);
    return field & (mask ^ mask >> 1) ? field | ~mask : field & mask;
  });
  operation<T>("bfi", [](T field, T base, u8 start, u8 length) -> T {
    if (start >= kBits<T>) return base;
    T mask = low_bits<T>(length) << start;
    return (base & ~mask) | (field << start & mask);
  });
}

template <class T>
void define_carries() {
  operation<T>("addc", [](T a, T b, bool carry) -> T { return a + b + carry; });
  operation<T>("subc", [](T a, T b, bool borrow) -> T { return a - b - borrow; });
  operation<T>("carry.addc", [](T a, T b, bool carry) { return carry ? a + b + 1 <= a : a + b < a; });
  operation<T>("carry.subc", [](T a, T b, bool borrow) { return borrow ? a <= b : a < b; });
}

u64 join(u32 low, u32 high) { return low | u64(high) << 32; }

u32 permute_bytes(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    u32 selector = selectors >> 4 * i;
    u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int i = 0; i < 8; ++i)
    result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

[[gnu::constructor]] void define_integers() {
  define_logic<bool>();
  operation<bool>("not", [](bool a) { return !a; });
  define_modular<u16>();
  define_modular<u32>();
  define_modular<u64>();
  define_ordered<u16, u32>();
  define_ordered<s16, s32>();
  define_ordered<u32, u64>();
  define_ordered<s32, s64>();
  define_ordered<u64, unsigned __int128>();
  define_ordered<s64, __int128>();
  define_bit_fields<u32>();
  define_bit_fields<u64>();
  define_carries<u32>();
  define_carries<u64>();

  // The assembler moves and selects every type one row at a time.
  operation<u32>("mov", [](u32 a) { return a; });
  operation<u32>("selp", [](u32 a, u32 b, u32 first) { return first ? a : b; });
  operation<u16>("pack", [](u16 low, u16 high) -> u32 { return low | u32(high) << 16; });
  operation<u32>("prmt", [](u32 a, u32 b, u32 selectors) { return permute_bytes(a, b, selectors); });
  operation<u32>("lop3", [](u32 a, u32 b, u32 c, u32 table) { return look_up_bits(a, b, c, table); });
  operation<u32>("shf.l.wrap", [](u32 a, u32 b, u32 by) -> u32 { return join(a, b) << by % 32 >> 32; });
  operation<u32>("shf.r.wrap", [](u32 a, u32 b, u32 by) -> u32 { return join(a, b) >> by % 32; });
  operation<u32>("shf.l.clamp",
                 [](u32 a, u32 b, u32 by) -> u32 { return by < 32 ? join(a, b) << by >> 32 : a; });
  operation<u32>("shf.r.clamp", [](u32 a, u32 b, u32 by) -> u32 { return by < 32 ? join(a, b) >> by : b; });
}

}  // namespace
}  // namespace emulator
