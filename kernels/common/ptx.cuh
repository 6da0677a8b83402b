// All of our inline PTX. The kernels include no CUDA header, so NVRTC alone compiles them, and quickly.
#pragma once

#define DEVICE __device__ __forceinline__

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// 16-bit floats are only stored; all arithmetic on them is in float.
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

namespace ptx {

DEVICE float to_float(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

// Rounds two floats to nearest even, into the low and the high half of a word.
template <class T> DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (SAME<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    unsigned short a, b;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(a) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(b) : "f"(high));
    pair = a | u32(b) << 16;
#endif
  }
  return pair;
}

DEVICE float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// One wide store. Written in C++, it can be split up and merged with the stores of a pack that is cut short.
DEVICE void store_whole(uint4* target, uint4 bytes) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(__cvta_generic_to_global(target)), "r"(bytes.x), "r"(bytes.y), "r"(bytes.z), "r"(bytes.w)
               : "memory");
}

DEVICE void store_whole(uint2* target, uint2 bytes) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};"
               :: "l"(__cvta_generic_to_global(target)), "r"(bytes.x), "r"(bytes.y) : "memory");
}

// `x`, from which the compiler cannot tell how it was made. It would otherwise make it again in every turn of a loop.
DEVICE u32 kept(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

DEVICE u64 kept(u64 x) {
  asm volatile("" : "+l"(x));
  return x;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 8 or 16 bytes to shared memory, or of zeros if not `valid`. Before sm_80 it is done at once.
template <class Word> DEVICE void copy_async(Word* target, const Word* source, bool valid) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Word) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(target)), "l"(source), "r"(valid ? 16 : 0) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                 :: "r"(shared_address(target)), "l"(source), "r"(valid ? 8 : 0) : "memory");
  }
#else
  Word word{};
  if (valid) word = *source;
  *target = word;
#endif
}

// Waits for this thread's copies. Other threads' copies need a barrier as well.
DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;\ncp.async.wait_group 0;" ::: "memory");
#endif
}

// Four 8x8 matrices of 16-bit values, each transposed. Lane `i` gives the address of row `i % 8` of matrix `i / 8`.
DEVICE void load_transposed(u32 (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

// c (16x8) += a (16x16) * b (16x8) on tensor cores. sm_75 takes it as two halves of the inner axis.
template <class T>
DEVICE void mma(float& c0, float& c1, float& c2, float& c3, const u32 (&a)[4], u32 b0, u32 b1) {
#define GPUDROP_MMA(TYPE)                                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                      \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
  if constexpr (SAME<T, bf16>) GPUDROP_MMA("bf16");
  else GPUDROP_MMA("f16");
#else
  static_assert(SAME<T, f16>, "bfloat16 starts at sm_80");
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
                 : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
#undef GPUDROP_MMA
}

}  // namespace ptx
