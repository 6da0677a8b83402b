"""A CUDA kernel of your own, inside the model: gpudrop train DATA --code examples/own_kernel.py

The feed-forward's activation is softsign, x / (1 + |x|). A function of NumPy arrays stands in on the CPU.
"""

from functools import cache

import numpy as np

import gpudrop as gd

SOURCE = """
extern "C" __global__ void softsign(const float* x, const float* dy, float* out, long long size) {
  const long long i = blockIdx.x * 256LL + threadIdx.x;
  if (i >= size) return;
  const float below = 1 + fabsf(x[i]);
  out[i] = dy ? dy[i] / (below * below) : x[i] / below;  // given dy, the gradient
}"""


def in_numpy(x, dy, out, size):
    below = 1 + np.abs(x)
    out[...] = x / below if dy is None else dy / (below * below)


@cache
def kernel(device):
    if device == "cpu":
        return in_numpy
    import cupy

    return cupy.RawKernel(SOURCE, "softsign")


def run(x, dy=None):
    out = gd.empty_like(x)
    gd.launch(kernel(x.device), x, dy, out, np.int64(x.size), grid=(x.size + 255) // 256, block=256)
    return out


class Softsign(gd.Function):
    def forward(self, x):
        return run(x), [x]

    def backward(self, gradient, x):
        return [run(x, gradient)]


class FeedForward(gd.Layer):
    cacheable = True

    def __init__(self, config):
        self.up = gd.Linear(config.width, config.ffn_width)
        self.down = gd.Linear(config.ffn_width, config.width)

    def forward(self, x):
        return self.down(Softsign()(self.up(x).astype("float32")))  # the kernel takes floats


class Block(gd.Block):
    def __init__(self, config):
        super().__init__(config)
        self.feed_forward = FeedForward(config)


def build(config):
    return gd.Transformer(config, block=Block)


if __name__ == "__main__":
    model = gd.Decoder(gd.DecoderConfig.preset("bridge"), code=build)
    trainer = gd.Trainer(model, gd.AdamW(model.parameters(), lr=0.01))
    results = [trainer.step(gd.Batch([list(b"my kerne")], [list(b"y kernel")])) for _ in range(30)]
    print(f"on {model.device}: loss {results[0].loss:.3f}, then loss {results[-1].loss:.3f}")
