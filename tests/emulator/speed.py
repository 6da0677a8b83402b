"""python -m tests.emulator tests.emulator.speed: how fast the emulator does each kind of work."""

import time

import cupy
import numpy as np
from ml_dtypes import bfloat16

from tests import emulator
from tests.emulator.selftests.tools import Cublas, filled, kernel

COUNT = 1 << 22

STREAM = "float4 v = x[i]; y[i] = make_float4(v.x * 2, v.y * 2, v.z * 2, v.w * 2);"
SOFTMAX = """
__shared__ float sums[8];
float e = expf(x[i]), sum = e;
for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
if (t % 32 == 0) sums[t / 32] = sum;
__syncthreads();
sum = 0;
for (int warp = 0; warp < 8; ++warp) sum += sums[warp];
y[i] = e / sum;
"""
TENSOR_CORES = r"""
__shared__ uint4 tile[128];
tile[t] = make_uint4(0x3f803f80, 0x3f803f80, 0x3f803f80, 0x3f803f80);
__syncthreads();
float c[4] = {};
for (int turn = 0; turn < 256; ++turn) {
  unsigned r[4], row = __cvta_generic_to_shared(tile + (t + 32 * turn) % 128);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row));
  for (int half = 0; half < 4; half += 2)
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(r[half]), "r"(r[half + 1]));
}
y[i] = c[0];
"""


def report(name, amount, unit, work):
    """Prints the best rate of five runs."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        emulator.settle()
        seconds.append(time.perf_counter() - start)
    print(f"{name:<44}{amount / min(seconds):>8.1f} {unit}")


def main():
    x, y = filled(COUNT, 1), filled(COUNT)
    stream, softmax = (
        kernel("float4* y, const float4* x", STREAM),
        kernel("float* y, const float* x", SOFTMAX),
    )
    tensor_cores = kernel("float* y", TENSOR_CORES)
    millions = COUNT / 1e6, "M elements/s"
    report("Scaling float32, 16 bytes a thread", *millions, lambda: stream((COUNT // 1024,), (256,), (y, x)))
    report("Softmax, one element a thread", *millions, lambda: softmax((COUNT // 256,), (256,), (y, x)))
    report(
        "Two mma for each ldmatrix",
        256 * 512 * 4096 / 1e9,
        "GFLOP/s",
        lambda: tensor_cores((64,), (128,), (y,)),
    )
    report(
        "Launches of one warp", 1, "thousand/s", lambda: [stream((1,), (32,), (y, x)) for _ in range(1000)]
    )

    cublas = Cublas()
    cublas.SetMathMode(16)
    for dtype in (bfloat16, np.float32, np.float64):
        a, b, c = (cupy.asarray(np.ones(shape, dtype, "F")) for shape in [(384, 128), (128, 768), (384, 768)])
        name, flops = f"GEMM of 384 x 768 x 128, {np.dtype(dtype)}", 2 * 384 * 768 * 128
        report(name, flops / 1e9, "GFLOP/s", lambda a=a, b=b, c=c: cublas.gemm(a, b, c))


if __name__ == "__main__":
    main()
