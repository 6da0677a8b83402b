"""What NVRTC makes of ordinary C++ gives the answers of NumPy and of exact arithmetic."""

import operator
from fractions import Fraction

import cupy
import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.emulator.selftests.tools import assert_same_bits, kernel

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # overflows and NaNs are the point

C_TYPES = {
    np.int8: "signed char",
    np.uint8: "unsigned char",
    np.int16: "short",
    np.uint16: "unsigned short",
    np.int32: "int",
    np.uint32: "unsigned",
    np.int64: "long long",
    np.uint64: "unsigned long long",
    np.float32: "float",
    np.float64: "double",
}
FLOATS = [np.float32, np.float64]
INTEGERS = [dtype for dtype in C_TYPES if dtype not in FLOATS]


def evaluate(expressions, result, *inputs, before=""):
    """A row for each C++ expression of a, b and c."""
    count, y = len(inputs[0]), cupy.empty((len(expressions), len(inputs[0])), result)
    named = list(zip("abc", inputs, strict=False))
    parameters = [f"{C_TYPES[result]}* y", *(f"const {C_TYPES[x.dtype.type]}* {n}_" for n, x in named)]
    body = [f"if (i >= {count}) return;", *(f"auto {name} = {name}_[i];" for name, _ in named)]
    body += [f"y[{row * count} + i] = {expression};" for row, expression in enumerate(expressions)]
    subject = kernel(", ".join(parameters), "\n".join(body), before=before)
    subject((-(-count // 128),), (128,), (y, *map(cupy.asarray, inputs)))
    return y.get()


def assert_exact(cases, result, *inputs, before=""):
    for row, expected in zip(evaluate(cases, result, *inputs, before=before), cases.values(), strict=True):
        assert_same_bits(row, np.asarray(expected).astype(result))


def any_bits(dtype, seed=0, count=4000):
    return (
        np.random.default_rng(seed)
        .integers(256, size=count * np.dtype(dtype).itemsize, dtype="u1")
        .view(dtype)
    )


def awkward_pairs(dtype):
    limits = np.finfo(dtype)
    edges = np.array(
        [0, 1, limits.smallest_subnormal, limits.smallest_normal, limits.max, np.inf, np.nan], dtype
    )
    a, b = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    ordinary = np.random.default_rng(0).standard_normal((2, 2000)).astype(dtype)
    return [
        np.concatenate([x.ravel(), any_bits(dtype, seed), ordinary[seed]]) for seed, x in enumerate((a, b))
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic_is_ieee_exact(dtype):
    a, b = awkward_pairs(dtype)
    cases = {"a + b": a + b, "a - b": a - b, "a * b": a * b, "a / b": a / b, "1 / a": 1 / a, "-a": -a}
    cases |= {
        "sqrt(a)": np.sqrt(a),
        "a * b + a": a * b + a,
        "fabs(a)": abs(a),
        "copysign(a, b)": np.copysign(a, b),
    }
    cases |= {f"{name}(a)": getattr(np, name)(a) for name in ("floor", "ceil", "trunc", "rint", "isfinite")}
    cases |= {"a < b": a < b, "!(a >= b)": ~(a >= b), "a == b": a == b, "a != b": a != b, "a <= b": a <= b}
    assert_exact(cases, dtype, a, b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_min_and_max_prefer_numbers_and_order_the_zeros(dtype):
    a, b = np.array([[1, np.nan, 2, -0.0, 0.0], [2, 3, np.nan, 0.0, -0.0]], dtype)
    assert_exact({"fmin(a, b)": [1, 3, 2, -0.0, -0.0], "fmax(a, b)": [2, 3, 2, 0.0, 0.0]}, dtype, a, b)


def test_a_float32_nan_has_the_bits_that_a_gpu_gives_it():
    assert_exact({"__float_as_uint(a - a)": [0x7FFFFFFF]}, np.uint32, np.array([np.inf], np.float32))


def round_exactly(value, mode):
    guess = np.float32(float(value))
    near = [guess, *np.nextafter(guess, np.array([-np.inf, np.inf], np.float32))]
    below = max(x for x in near if Fraction(float(x)) <= value)
    above = min(x for x in near if Fraction(float(x)) >= value)
    nearest = min(below, above, key=lambda x: (abs(Fraction(float(x)) - value), x.view(np.uint32) & 1))
    return {"rd": below, "ru": above, "rz": below if value > 0 else above, "rn": nearest}[mode]


def test_rounding_modifiers_round_the_exact_result():
    inputs = np.random.default_rng(0).standard_normal((3, 100)).astype(np.float32)
    exact = [[Fraction(float(x)) for x in column] for column in inputs.T]
    operations = {
        "__fadd_{}(a, b)": lambda a, b, c: a + b,
        "__fmul_{}(a, b)": lambda a, b, c: a * b,
        "__fdiv_{}(a, b)": lambda a, b, c: a / b,
        "__fmaf_{}(a, b, c)": lambda a, b, c: a * b + c,
        "__double2float_{}((double)a * b)": lambda a, b, c: a * b,
        "__ll2float_{}((long long)(a * 0x1p40f) + 1)": lambda a, b, c: int(a * 2**40) + 1,
    }
    cases = {
        expression.format(mode): [round_exactly(function(*values), mode) for values in exact]
        for expression, function in operations.items()
        for mode in ("rn", "rz", "rd", "ru")
    }
    assert_exact(cases, np.float32, *inputs)


@pytest.mark.parametrize("dtype", FLOATS)
def test_libdevice_is_as_accurate_as_nvidia_documents(dtype):
    a = np.concatenate([np.linspace(-30, 30, 2000), np.geomspace(1e-9, 1, 500)]).astype(dtype)
    x = a.astype(np.longdouble)
    cases = {
        "exp(a)": np.exp(x),
        "log(fabs(a))": np.log(abs(x)),
        "tanh(a)": np.tanh(x),
        "exp2(a)": np.exp2(x),
    }
    cases |= {"log1p(fabs(a))": np.log1p(abs(x)), "rsqrt(fabs(a))": 1 / np.sqrt(abs(x)), "cos(a)": np.cos(x)}
    cases |= {"sin(a * 0x1p40f)": np.sin(x * 2**40), "pow(fabs(a), a / 2)": abs(x) ** (x / 2)}
    for name, actual in zip(cases, evaluate(cases, dtype, a), strict=True):
        ulps = abs(actual - cases[name]) / np.spacing(abs(cases[name]).astype(dtype))
        assert ulps.max() <= (4 if "pow" in name else 2), name


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_matches_python(dtype):
    bits = 8 * np.dtype(dtype).itemsize
    a, b = any_bits(dtype, 1, 500), any_bits(dtype, 2, 500) >> (any_bits("u1", 3, 500) % bits).astype(dtype)
    b[(b == 0) | (b == -1)] = 3
    operations = {
        "a + b": operator.add,
        "a - b": operator.sub,
        "a * b": operator.mul,
        "a & b": operator.and_,
        "a | b": operator.or_,
        "a ^ b": operator.xor,
        "a < b": operator.lt,
        "a >= b": operator.ge,
        "a / b": lambda a, b: int(Fraction(a, b)),
        "a % b": lambda a, b: a - int(Fraction(a, b)) * b,
        "a / 7": lambda a, b: int(Fraction(a, 7)),
        "a < b ? a : b": min,
        "a > b ? a : b": max,
        "~a": lambda a, b: ~a,
        f"a << (b & {bits - 1})": lambda a, b: a << b % bits,
        f"a >> (b & {bits - 1})": lambda a, b: a >> b % bits,
        "a >> 3 & 15": lambda a, b: a >> 3 & 15,
        "(signed char)(a >> 2)": lambda a, b: ((a >> 2) + 128) % 256 - 128,
        "__popcll(a)": lambda a, b: (a % 2**64).bit_count(),
        "__clzll(b)": lambda a, b: 64 - (b % 2**64).bit_length(),
        "__brev(a)": lambda a, b: int(f"{a % 2**32:032b}"[::-1], 2),
        "__umulhi(a, b)": lambda a, b: (a % 2**32) * (b % 2**32) >> 32,
        "__umul64hi(a, b)": lambda a, b: (a % 2**64) * (b % 2**64) >> 64,
        "__funnelshift_l(a, b, 5)": lambda a, b: (b << 5 | a % 2**32 >> 27) % 2**32,
        "__byte_perm(a, b, 0x5410)": lambda a, b: a % 2**16 | b % 2**16 << 16,
    }
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    cases = {
        text: np.array([f(*pair) % 2**64 for pair in pairs], np.uint64) for text, f in operations.items()
    }
    assert_exact(cases, dtype, a, b)


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("origin", [np.int32, np.uint32, np.int64, np.uint64, *FLOATS])
def test_conversions_to_floats_round_to_nearest(origin, target):
    a = any_bits(origin)
    assert_exact({"a": a}, target, a)


def test_conversions_to_integers_saturate():
    a = np.array([2.5, -2.5, 3.5, 1e30, -1e30, np.nan], np.float32)
    top, bottom = 2**31 - 1, -(2**31)
    cases = {
        "__float2int_rz(a)": [2, -2, 3, top, bottom, 0],
        "__float2int_rn(a)": [2, -2, 4, top, bottom, 0],
        "__float2uint_ru(a)": [3, 0, 4, 2**32 - 1, 0, 0],
        "__float2ll_rd(a)": [2, -3, 3, 2**63 - 1, -(2**63), -(2**63)],
    }
    assert_exact(cases, np.int64, a)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", bfloat16)])
def test_16_bit_floats_convert_exactly_at_every_value_and_every_tie(name, dtype):
    helpers = """
    __device__ float widen(unsigned short h) { float x; asm("cvt.f32.HALF %0, %1;" : "=f"(x) : "h"(h)); return x; }
    __device__ unsigned short narrow(float x) {
      unsigned short h; asm("cvt.rn.HALF.f32 %0, %1;" : "=h"(h) : "f"(x)); return h;
    }
    __device__ unsigned pack(float high, float low) {
      unsigned both; asm("cvt.rn.HALFx2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low)); return both;
    }""".replace("HALF", name)
    every = np.arange(2**16, dtype=np.uint16)
    values = every.view(dtype).astype(np.float32)
    assert_exact({"widen(a)": values}, np.float32, every, before=helpers)

    ties = values[:-1] / 2 + values[1:] / 2
    a = np.concatenate(
        [values, ties, np.nextafter(ties, 0 * ties), np.nextafter(ties, 2 * ties), any_bits("f4")]
    )
    a = np.append(a, np.float32([65519.996, 65520]))
    rounded = ["narrow(a)", "pack(a, 1) >> 16", "pack(1, a)"]
    for row in evaluate(rounded, np.uint16, a, before=helpers):
        assert_same_bits(row.view(dtype), a.astype(dtype))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_16_bit_arithmetic_rounds_once_in_each_half_of_a_register(dtype):
    helper = """__device__ unsigned fused(unsigned a, unsigned b, unsigned c) {
      asm("fma.rn.HALFx2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c;
    }""".replace("HALF", "f16" if dtype is np.float16 else "bf16")
    inputs = np.random.default_rng(0).integers(-40, 40, (3, 2000)).astype(dtype)
    a, b, c = inputs.astype(np.float32)
    expected = (a * b + c).astype(dtype).view(np.uint32)
    assert_exact({"fused(a, b, c)": expected}, np.uint32, *inputs.view(np.uint32), before=helper)


def test_flush_to_zero_applies_only_where_it_is_asked_for():
    helper = """__device__ float power(float x, bool flush) {
      if (flush) asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); else asm("ex2.approx.f32 %0, %0;" : "+f"(x));
      return x;
    }"""
    cases = {"power(a, false)": [8, 2.0**-130, 0], "power(a, true)": [8, 0, 0]}
    assert_exact(cases, np.float32, np.float32([3, -130, -np.inf]), before=helper)


def test_shuffles_and_votes_move_values_as_the_programming_guide_says():
    a = np.random.default_rng(0).integers(1000, size=128, dtype=np.uint32)
    t = np.arange(128)
    odd = (a & 1).reshape(4, 32)
    cases = {
        "__shfl_xor_sync(~0u, a, 9)": a[t ^ 9],
        "__shfl_sync(~0u, a, 3)": a[t & ~31 | 3],
        "__shfl_sync(~0u, a, 5, 4)": a[t & ~3 | 1],
        "__shfl_down_sync(~0u, a, 3, 16)": a[np.where(t % 16 < 13, t + 3, t)],
        "__shfl_up_sync(~0u, a, 2, 8)": a[np.where(t % 8 >= 2, t - 2, t)],
        "__ballot_sync(~0u, a & 1)": (odd << np.arange(32)).sum(1).repeat(32),
        "__any_sync(~0u, t == 40)": t // 32 == 1,
        "__all_sync(~0u, t != 40)": t // 32 != 1,
        "__syncthreads_count(a & 1)": np.full(128, odd.sum()),
        "__syncthreads_or(t == 40)": np.ones(128),
        "__syncthreads_and(t != 40)": np.zeros(128),
    }
    assert_exact(cases, np.uint32, a)


def test_calls_tables_and_generic_pointers_work():
    helpers = """
    __constant__ int primes[4] = {2, 3, 5, -7};
    __device__ const int squares[4] = {0, 1, 4, 9};
    __device__ __noinline__ int read(const int* anywhere, int k) { return k < 0 ? 0 : anywhere[k]; }
    __device__ int from_shared(int a) { __shared__ int s[128]; s[threadIdx.x] = a; return read(s, threadIdx.x); }
    __device__ int from_local(int a) { int own[2] = {a, -a}; return read(own, 1); }"""
    a = np.arange(100, dtype=np.int32)
    cases = {"primes[a & 3]": np.resize([2, 3, 5, -7], 100), "read(squares, a & 3)": (a & 3) ** 2}
    cases |= {"read(a_, a - 50)": np.maximum(a - 50, 0), "from_shared(a)": a, "from_local(a)": -a}
    assert_exact(cases, np.int32, a, before=helpers)


def test_a_struct_can_be_passed_by_value():
    layout = np.dtype([("flag", "i1"), ("scale", "f8"), ("table", "i4", 4)], align=True)
    settings, y = np.array([(-3, 0.5, [10, 20, 30, 40])], layout), cupy.empty(4)
    subject = kernel(
        "char first, Settings s, double* y",
        "y[t] = first + s.flag + s.scale * s.table[t];",
        before="struct Settings { signed char flag; double scale; int table[4]; };",
    )
    subject((1,), (4,), (np.int8(1), settings, y))
    assert y.get().tolist() == [3, 8, 13, 18]
