"""gpudrop's decoder and update as a practised user of PyTorch would write them, for the benchmarks.

It has fused projections, SDPA, `rms_norm` and fused AdamW, and waits for the device once an update.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from profiling.workload import CLIP, LR, WARM_UP, Feed


def rotate(x, turns):
    """`x` is `[..., heads, size]` and `turns` `[..., 1, size / 2, 2]`, a cosine and a sine for each pair."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # which fuses real arithmetic, and leaves complex arithmetic alone
        (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).type_as(x)


def attend(q, k, v, p=0.0):
    """Each is `[batch, length, heads, size]`, and the result `[batch, length, width]`."""
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True, enable_gqa=grouped)
    return mixed.transpose(1, 2).flatten(2)


def exact_norm(gradients):
    """On the CPU, PyTorch's own adds a tensor's squares in a few running float32 sums, which lose the small ones."""
    pieces = (piece for gradient in gradients for piece in gradient.flatten().split(2**18))
    return sum(piece.double().square().sum() for piece in pieces).sqrt().float()


def _parameter(values):
    return nn.Parameter(torch.from_numpy(np.ascontiguousarray(values)))


class Block(nn.Module):
    def __init__(self, config, weights, layer, dropout):
        super().__init__()

        def fused(*names):
            return _parameter(np.concatenate([weights[f"blocks.{layer}.{name}"].T for name in names]))

        self.heads, self.eps, self.dropout = config.head_layout, config.norm_eps, dropout
        self.attention_gain, self.ffn_gain = fused("attention_gain"), fused("ffn_gain")
        self.qkv, self.output = fused("query", "key", "value"), fused("output")
        self.gate_up, self.down = fused("gate", "up"), fused("down")

    def forward(self, x, turns):
        query, kv, size = self.heads
        qkv = F.linear(F.rms_norm(x, x.shape[-1:], self.attention_gain, self.eps), self.qkv)
        q, k, v = qkv.unflatten(-1, (-1, size)).split([query, kv, kv], dim=2)
        x = x + F.dropout(F.linear(attend(rotate(q, turns), rotate(k, turns), v), self.output), self.dropout)
        gate, up = F.linear(F.rms_norm(x, x.shape[-1:], self.ffn_gain, self.eps), self.gate_up).chunk(2, -1)
        return x + F.dropout(F.linear(F.silu(gate) * up, self.down), self.dropout)


class Decoder(nn.Module):
    """With a tied head. `weights` are a gpudrop decoder's, by name."""

    def __init__(self, config, weights, dropout):
        super().__init__()
        self.eps = config.norm_eps
        self.embedding, self.final_gain = _parameter(weights["embedding"]), _parameter(weights["final_gain"])
        self.blocks = nn.ModuleList(Block(config, weights, layer, dropout) for layer in range(config.layers))
        turns = torch.from_numpy(config.rotation.cos_sin(range(config.context))).float()
        self.register_buffer("turns", turns.view(config.context, 1, -1, 2))

    def forward(self, ids):
        x = F.embedding(ids[:, :-1], self.embedding)
        for block in self.blocks:
            x = block(x, self.turns)
        logits = F.linear(F.rms_norm(x, x.shape[-1:], self.final_gain, self.eps), self.embedding)
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


class Trainer:
    """`mode` is that of `torch.compile`, or None for eager. A 16-bit `dtype` means autocast."""

    def __init__(self, workload, weights, device, dtype, *, dropout=0.0, mode=None):
        self.workload, self.device, self.dtype = workload, device, getattr(torch, dtype)
        self.feed = Feed(workload.every, self._prepare)
        self.model = Decoder(workload.config, {n: w.copy() for n, w in weights.items()}, dropout).to(device)
        self.loss = (
            torch.compile(self.model, mode=mode, fullgraph=True, dynamic=False) if mode else self.model
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=LR, fused=True)
        self.scaler = torch.amp.GradScaler(device, init_scale=2.0**10, enabled=dtype == "float16")
        # A CUDA graph overwrites its results at each replay, so gradients that add up need memory of their own.
        self.keeps_gradients = mode is not None and workload.every > 1
        if self.keeps_gradients:
            for parameter in self.model.parameters():
                parameter.grad = torch.zeros_like(parameter)

    def update(self, number):
        """The loss and the gradient norm. The warm-up, which is compared and not timed, has the exact norm."""
        total = 0
        for ids in self.feed.group(number):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
                loss = self.loss(ids.to(self.device, non_blocking=True)) / self.workload.every
            self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        parameters = list(self.model.parameters())
        gradients = [parameter.grad for parameter in parameters]
        norm = exact_norm(gradients) if number < WARM_UP else nn.utils.get_total_norm(gradients, foreach=True)
        nn.utils.clip_grads_with_norm_(parameters, CLIP, norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        self.feed.prepare_first_of(number + 1)
        return torch.stack([total, norm]).tolist()

    def _prepare(self, update, index):
        """An upload from pinned memory does not wait for the device."""
        ids = torch.from_numpy(self.workload.microbatch(update, index))
        return ids.pin_memory() if self.device == "cuda" else ids
