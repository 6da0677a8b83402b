// Floating-point instructions and conversions. The scheduler sets the host's rounding mode around those
// with .rz, .rm or .rp, and the assembler turns .ftz and .sat into instructions of their own.
// An .approx instruction gives the nearly exact result.
#include <cmath>
#include <limits>

#include "lanewise.h"

namespace emulator {
namespace {

// A NaN loses to a number, and -0 is less than +0.
template <class T>
T smaller(T a, T b) {
  return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}

template <class T>
T larger(T a, T b) {
  return -smaller(-a, -b);
}

template <class T>
void define_comparisons() {
  operation<T>("setp.eq", [](T a, T b) { return a == b; });
  operation<T>("setp.ne", [](T a, T b) -> bool { return (a < b) | (a > b); });
  operation<T>("setp.lt", [](T a, T b) { return a < b; });
  operation<T>("setp.le", [](T a, T b) { return a <= b; });
  operation<T>("setp.gt", [](T a, T b) { return a > b; });
  operation<T>("setp.ge", [](T a, T b) { return a >= b; });
  operation<T>("setp.equ", [](T a, T b) { return !((a < b) | (a > b)); });
  operation<T>("setp.neu", [](T a, T b) { return a != b; });
  operation<T>("setp.ltu", [](T a, T b) { return !(a >= b); });
  operation<T>("setp.leu", [](T a, T b) { return !(a > b); });
  operation<T>("setp.gtu", [](T a, T b) { return !(a <= b); });
  operation<T>("setp.geu", [](T a, T b) { return !(a < b); });
  operation<T>("setp.num", [](T a, T b) -> bool { return (a == a) & (b == b); });
  operation<T>("setp.nan", [](T a, T b) -> bool { return (a != a) | (b != b); });
}

template <class T>
void define_arithmetic() {
  define_comparisons<T>();
  operation<T>("add", [](T a, T b) { return a + b; });
  operation<T>("sub", [](T a, T b) { return a - b; });
  operation<T>("mul", [](T a, T b) { return a * b; });
  operation<T>("div", [](T a, T b) { return a / b; });
  operation<T>("fma", [](T a, T b, T c) { return std::fma(a, b, c); });
  operation<T>("rcp", [](T a) { return 1 / a; });
  operation<T>("sqrt", [](T a) { return std::sqrt(a); });
  operation<T>("rsqrt", [](T a) -> T { return 1 / std::sqrt(f64(a)); });
  operation<T>("neg", [](T a) { return -a; });
  operation<T>("abs", [](T a) { return std::abs(a); });
  operation<T>("min", [](T a, T b) { return smaller(a, b); });
  operation<T>("max", [](T a, T b) { return larger(a, b); });
  operation<T>("copysign", [](T sign, T size) { return std::copysign(size, sign); });
  operation<T>("testp.finite", [](T a) { return std::isfinite(a); });
  operation<T>("testp.infinite", [](T a) { return std::isinf(a); });
  operation<T>("testp.number", [](T a) { return a == a; });
  operation<T>("testp.notanumber", [](T a) { return a != a; });

  operation<T>("ftz",
               [](T a) { return std::abs(a) < std::numeric_limits<T>::min() ? std::copysign(T(0), a) : a; });
  operation<T>("sat", [](T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; });
  operation<T>("rni", [](T a) { return std::nearbyint(a); });
  operation<T>("rzi", [](T a) { return std::trunc(a); });
  operation<T>("rmi", [](T a) { return std::floor(a); });
  operation<T>("rpi", [](T a) { return std::ceil(a); });
}

// Computed in float64, which is wide enough for the one rounding that follows to be the right one.
template <class Half, class Function>
void half_operation(const char* name, Function) {
  using Two = Pair<Half>;
  static constexpr auto apply = [](Half a, Half b, Half c) { return Half(f64(Function{}(a, b, c))); };
  operation<Half>(name, [](Half a, Half b, Half c) { return apply(a, b, c); });
  operation<Two>(name, [](Two a, Two b, Two c) {
    return Two{apply(a.low, b.low, c.low), apply(a.high, b.high, c.high)};
  });
}

template <class Half>
void define_half() {
  define_comparisons<Half>();
  half_operation<Half>("add", [](f64 a, f64 b, f64) { return a + b; });
  half_operation<Half>("sub", [](f64 a, f64 b, f64) { return a - b; });
  half_operation<Half>("mul", [](f64 a, f64 b, f64) { return a * b; });
  half_operation<Half>("fma", [](f64 a, f64 b, f64 c) { return a * b + c; });
  half_operation<Half>("neg", [](f64 a, f64, f64) { return -a; });
  half_operation<Half>("abs", [](f64 a, f64, f64) { return std::abs(a); });
  define({"cvt", kName<Pair<Half>>, "f32"},
         lanewise([](f32 high, f32 low) { return Pair<Half>{Half(low), Half(high)}; }));
}

// Floats saturate when they become integers, and a NaN becomes 0 or, with 64 bits on either side, the top
// bit.
template <class To, class From>
To convert(From value) {
  using Limits = std::numeric_limits<To>;
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    if (value != value) return sizeof(To) == 8 || sizeof(From) == 8 ? To(1) << (8 * sizeof(To) - 1) : 0;
    return value <= From(Limits::min())   ? Limits::min()
           : value >= From(Limits::max()) ? Limits::max()
                                          : To(value);
  } else {
    return To(value);
  }
}

template <class To, class... From>
void define_conversions_to() {
  (define({"cvt", kName<To>, kName<From>}, lanewise([](From value) { return convert<To>(value); })), ...);
}

template <class... Type>
void define_conversions_among() {
  (define_conversions_to<Type, Type...>(), ...);
}

[[gnu::constructor]] void define_floats() {
  define_arithmetic<f32>();
  define_arithmetic<f64>();
  operation<f32>("ex2", [](f32 a) { return std::exp2(a); });
  operation<f32>("lg2", [](f32 a) { return std::log2(a); });
  operation<f32>("sin", [](f32 a) { return std::sin(a); });
  operation<f32>("cos", [](f32 a) { return std::cos(a); });
  operation<f32>("tanh", [](f32 a) { return std::tanh(a); });
  define_half<f16>();
  define_half<bf16>();

  // The assembler takes any other conversion of a 16-bit float by way of one of these.
  define_conversions_among<u8, s8, u16, s16, u32, s32, u64, s64, f32, f64>();
  define_conversions_to<f32, f16, bf16>();
  define_conversions_to<f16, f32, f64>();
  define_conversions_to<bf16, f32, f64>();
}

}  // namespace
}  // namespace emulator
