"""PyTorch's equivalent of each op, for the kernel benchmark.

Each function takes an op's arguments as tensors, does what a model would have done beforehand, and returns the work
to time. The work returns its results under the op's names for them. Dropout draws PyTorch's own mask, unless it is
given our multipliers so that the results can be compared.
"""

import math

import numpy as np
import torch
from torch.nn import functional as F

from gpudrop.backend import ops
from gpudrop.backend.cpu.dropout import attention_multiplier
from gpudrop.backend.select import select
from profiling.torch_decoder import attend, rotate

EQUIVALENTS = {}


def work_for(case, device, *, our_mask=False):
    """None if PyTorch has nothing like the op."""
    if case.op not in EQUIVALENTS:
        return None
    given = {
        name: _tensor(v, device) if isinstance(v, np.ndarray) else v for name, v in case.arguments.items()
    }

    cursor = case.arguments.get("cursor")
    p = 0.0 if cursor is None else cursor.item(1) / 2**64

    def drop(x):
        if not our_mask:
            return F.dropout(x, p)
        multipliers = select("cpu").empty(tuple(x.shape), np.dtype("float32"))
        ops.dropout_mask(multipliers, select("cpu").upload(cursor), given["mask"])
        return (x * _tensor(multipliers.read(), device)).type_as(x)

    def mix(q, k, v):
        """PyTorch's fused attention cannot be given a mask for its probabilities."""
        if not (p and our_mask):
            return attend(q, k, v, p)
        rows, length, heads, size = q.shape
        matrices, every = np.arange(rows * heads, dtype=np.uint64).reshape(rows, heads), slice(0, length)
        mask = attention_multiplier(
            cursor, given["mask"], matrices, length, every, every, np.dtype("float32")
        )
        q, k, v = (x.transpose(1, 2).float().repeat_interleave(heads // x.shape[2], 1) for x in (q, k, v))
        ahead = torch.full((length, length), -math.inf, device=device).triu(1)
        weights = (q @ k.mT / math.sqrt(size) + ahead).softmax(-1) * _tensor(mask, device)
        return (weights @ v).transpose(1, 2).flatten(2).type_as(given["qkv"])

    return EQUIVALENTS[case.op](**given, drop=drop, mix=mix)


def _tensor(values, device):
    """By way of the bits, as PyTorch does not know NumPy's bfloat16."""
    bits = torch.from_numpy(values.view(f"i{values.itemsize}").copy())
    return bits.view(getattr(torch, values.dtype.name)).to(device)


def equivalent(function):
    EQUIVALENTS[function.__name__] = function
    return function


def _heads_of(qkv, heads):
    return qkv.unflatten(-1, (-1, heads.size)).split([heads.query, heads.kv, heads.kv], dim=-2)


def _gradients(output, upstream, **inputs):
    """The work of a backward, by autograd."""
    wanted = list(inputs.values())
    return lambda: dict(
        zip(inputs, torch.autograd.grad(output, wanted, upstream, retain_graph=True), strict=True)
    )


@equivalent
def matmul(a, b, out, transpose_a=False, transpose_b=False, add=False, **_):
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    if add and a.dtype == out.dtype:
        return lambda: {"out": out.addmm_(a, b)}
    return lambda: {"out": out.add_(a @ b) if add else a @ b}


def _dropped_products(x, a, adapters, drop):
    """A dropped copy and a product for each, as in PEFT."""
    return lambda: (a.unflatten(0, (adapters, -1)) @ drop(x.expand(adapters, *x.shape)).mT).flatten(0, 1)


@equivalent
def dropped_matmul(x, a, adapters, drop, **_):
    products = _dropped_products(x, a, adapters, drop)
    return lambda: {"low": products()}


@equivalent
def dropped_matmul_backward(dlow, x, a, adapters, drop, **_):
    """It leaves out the adding to `da`, so only `dx` is compared."""
    low = _dropped_products(x.requires_grad_(), a.requires_grad_(), adapters, drop)()
    gradients = _gradients(low, dlow, dx=x, da=a)
    return lambda: {"dx": gradients()["dx"]}


def _adapters(low, b, scales):
    """A product for each, as in PEFT. Every output must have one."""
    widths, each = (scales != 0).sum(0).flatten().tolist(), scales.amax(0).flatten().tolist()
    return lambda: torch.cat(
        [
            F.linear(rows.T, own) * scale
            for rows, own, scale in zip(low.split(b.shape[1]), b.split(widths), each, strict=True)
        ],
        dim=1,
    )


@equivalent
def low_rank(low, b, scales, **_):
    products = _adapters(low, b, scales)
    return lambda: {"out": products()}


@equivalent
def low_rank_backward(dout, low, b, scales, **_):
    return _gradients(_adapters(low.requires_grad_(), b.requires_grad_(), scales)(), dout, dlow=low, db=b)


@equivalent
def attention(qkv, heads, mix, **_):
    return lambda: {"out": mix(*_heads_of(qkv, heads))}


@equivalent
def attention_backward(dout, qkv, heads, mix, **_):
    return _gradients(mix(*_heads_of(qkv.requires_grad_(), heads)), dout, dqkv=qkv)


@equivalent
def decode(qkv, cache, heads, **_):
    """For one new token at the end of a full cache."""
    q = _heads_of(qkv, heads)[0].transpose(1, 2)
    cache = torch.cat([cache[:, :-1], qkv[..., -cache.shape[2] :]], dim=1)
    k, v = (x.contiguous() for x in cache.unflatten(-1, (-1, heads.size)).transpose(1, 2).chunk(2, dim=1))
    return lambda: {
        "out": F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)
    }


@equivalent
def choose(logits, **_):
    """At temperature 0."""
    return lambda: {"tokens": logits.argmax(dim=1)}


@equivalent
def embedding(table, ids, **_):
    return lambda: {"out": F.embedding(ids, table)}


@equivalent
def embedding_backward(dout, ids, dtable, **_):
    return lambda: {"dtable": dtable.index_add_(0, ids, dout)}


@equivalent
def rmsnorm(x, gain, branch, eps, drop, **_):
    def work():
        total = x + drop(branch)
        return {"total": total, "y": F.rms_norm(total, gain.shape, gain, eps).type_as(branch)}

    return work


@equivalent
def rmsnorm_backward(dy, total, gain, rstd, dgain, dtotal, drop, **_):
    eps = float(rstd[0].double() ** -2 - total[0].double().square().mean())
    y = F.rms_norm(total.requires_grad_(), gain.shape, gain.requires_grad_(), eps).type_as(dy)
    backward = _gradients(y, dy, dx=total, dgain=gain)

    def work():
        found = backward()
        dx = found["dx"].add_(dtotal)
        return {"dx": dx, "dgain": dgain.add_(found["dgain"]), "dbranch": drop(dx.type_as(dy))}

    return work


@equivalent
def rope(x, positions, cos_sin, rotated, **_):
    """In place, since a model in PyTorch need not copy the values."""
    turned = x[:, :rotated].unflatten(-1, (-1, cos_sin.shape[1]))
    angles = cos_sin[positions].unflatten(-1, (1, -1, 2))

    def work():
        turned.copy_(rotate(turned, angles))
        return {"out": x}

    return work


@equivalent
def qkv(x, heads, positions, cos_sin, bias, query_gain, key_gain, eps, **_):
    angles = cos_sin[positions].unflatten(-1, (1, -1, 2))

    def work():
        query, key, value = _heads_of(x + bias, heads)
        normed = (
            F.rms_norm(one, gain.shape, gain, eps) for one, gain in ((query, query_gain), (key, key_gain))
        )
        return {
            "out": torch.cat([*(rotate(one, angles) for one in normed), value], -2).flatten(-2).type_as(x)
        }

    return work


@equivalent
def dequantize(codes, maxima, nested, tables, out, **_):
    def work():
        scales = tables[maxima.long()] * nested.repeat_interleave(ops.NF4_NESTED)[: len(maxima)] + tables[-1]
        levels = tables[ops.NF4_NESTED + torch.stack([codes >> 4, codes & 15], -1).long()]
        return {"out": (levels.view(-1, ops.NF4_BLOCK) * scales[:, None]).view(out.shape).type_as(out)}

    return work


def _int8_product(x, before, matrix, after, width):
    """In float32 butterflies, as a rounding that differed would change codes."""

    def turned(rows):
        for level in range(6):
            first, second = rows.view(-1, 2, 2**level).unbind(1)
            rows = torch.stack([first + second, first - second], 1).view(rows.shape)
        return rows

    rows = turned(F.pad(x.float(), (0, matrix.shape[0] - x.shape[1]))) * before
    peaks = rows.abs().amax(1, keepdim=True)
    codes = (rows * (torch.full_like(peaks, ops.INT8_MOST) / peaks)).round().to(torch.int8)
    sums = turned(torch._int_mm(codes, matrix).float() * after)
    return (sums * (peaks / (ops.INT8_MOST * ops.INT8_BLOCK)))[:, :width].type_as(x)


@equivalent
def int8_matmul(x, codes, factors, out, **_):
    return lambda: {"out": _int8_product(x, 1, codes.T, factors, out.shape[1])}


@equivalent
def int8_matmul_backward(dy, codes, factors, dx, **_):
    return lambda: {"dx": _int8_product(dy, factors, codes.T.contiguous().T, 1, dx.shape[1])}


def _gated(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


@equivalent
def swiglu(gate_up, **_):
    return lambda: {"out": _gated(gate_up)}


@equivalent
def swiglu_backward(dout, gate_up, **_):
    return _gradients(_gated(gate_up.requires_grad_()), dout, dgate_up=gate_up)


@equivalent
def dropout(x, drop, **_):
    return lambda: {"y": drop(x)}


@equivalent
def cross_entropy(logits, targets, count, upstream, **_):
    logits, targets, weights = (
        logits.requires_grad_(),
        targets.long(),
        (upstream / count).expand(len(targets)),
    )

    def work():
        losses = F.cross_entropy(logits.float(), targets, reduction="none")
        return {"losses": losses, "logits": torch.autograd.grad(losses, logits, weights)[0]}

    return work


@equivalent
def softmax(x, **_):
    return lambda: {"y": x.softmax(-1)}


@equivalent
def sum_squares(gradient, **_):
    """For whole chunks."""
    return lambda: {"squares": torch.linalg.vector_norm(gradient.view(-1, ops.CHUNK), dim=1).square()}


@equivalent
def adamw(weights, gradient, mean, square, settings, verdict, **_):
    """For two parameters of one size, of which the second decays. Clipping is not timed."""
    rate, decay, beta1, _, beta2, _, unbias, eps = settings.tolist()
    step = math.log(1 - unbias**-2, beta2)
    lr, parameters = rate * (1 - beta1**step), weights.chunk(2)
    groups = [{"params": [p], "weight_decay": i * decay / lr} for i, p in enumerate(parameters)]
    optimizer = torch.optim.AdamW(groups, lr, (beta1, beta2), eps, fused=True)
    gradient *= verdict[2] / verdict[1]
    for p, g, m, v in zip(parameters, gradient.chunk(2), mean.chunk(2), square.chunk(2), strict=True):
        p.grad, optimizer.state[p] = g, {"step": p.new_tensor(step - 1), "exp_avg": m, "exp_avg_sq": v}

    def work():
        optimizer.step()
        return {"weights": weights, "mean": mean, "square": square}

    return work


@equivalent
def orthogonalize(x, out, steps, **_):
    """For matrices with no more rows than columns."""
    a, b, c = ops.QUINTIC
    diagonal = a * torch.eye(x.shape[1], dtype=out.dtype, device=x.device)

    def work():
        y = F.normalize(x, dim=(1, 2), eps=ops.LEAST_NORM).type_as(out)
        for _ in range(steps):
            gram = y @ y.mT
            y = (torch.baddbmm(gram, gram, gram, beta=b, alpha=c) + diagonal) @ y
        return {"out": y}

    return work


@equivalent
def convolution(x, weight, **_):
    """For rows of one document, with SiLU."""
    (channels, taps), weights = weight.shape, weight[:, None].type_as(x)
    return lambda: {"out": F.silu(F.conv1d(F.pad(x.mT, (taps - 1, 0)), weights, groups=channels)).mT}


@equivalent
def delta_rule(qkv, beta_logit, log_decay, out, heads, **_):
    """For rows of one document, in chunks and in float32, as a model does that has no kernel for it."""

    def work():
        q, k, v = qkv.float().split([heads.key * heads.key_size] * 2 + [out.shape[2]], dim=2)
        q, k = (
            x.unflatten(2, (heads.key, -1)).repeat_interleave(heads.value // heads.key, 2) for x in (q, k)
        )
        q, k = (x * (x.square().sum(3, keepdim=True) + ops.DELTA_EPS).rsqrt() for x in (q, k))
        gates = beta_logit.sigmoid()[..., None], log_decay.clamp(ops.LEAST_LOG_DECAY)[..., None]
        whole = q / math.sqrt(heads.key_size), k, v.unflatten(2, (heads.value, -1)), *gates
        state, results = q.new_zeros(len(q), heads.value, heads.key_size, heads.value_size), []
        for q, k, v, beta, g in zip(*(x.transpose(1, 2).split(64, 2) for x in whole), strict=True):
            total = g.cumsum(2)
            fade, entering = (total - total.mT).tril().exp().tril(), total.exp()
            wanted = beta * (v - entering * k @ state)
            u = torch.linalg.solve_triangular(beta * k @ k.mT * fade, wanted, upper=False, unitriangular=True)
            results.append(entering * q @ state + (q @ k.mT * fade) @ u)
            state = entering[:, :, -1:] * state + (fade[:, :, -1, :, None] * k).mT @ u
        return {"out": torch.cat(results, 2).transpose(1, 2).flatten(2).type_as(out)}

    return work


@equivalent
def gated_norm(x, gate, gain, eps, **_):
    return lambda: {"y": F.rms_norm(x, gain.shape, gain.type_as(x), eps) * F.silu(gate)}


@equivalent
def fold(source, target, **_):
    return lambda: {"target": target.add_(source)}


@equivalent
def unary(x, y, **_):
    """For a copy."""
    return lambda: {"y": y.copy_(x)}


@equivalent
def binary(a, b, out, **_):
    """For an addition."""
    return lambda: {"out": torch.add(a, b, out=out)}


@equivalent
def sum_middle(x, out, **_):
    return lambda: {"out": x.sum(1, dtype=out.dtype)}


@equivalent
def transpose(x, **_):
    return lambda: {"out": x.T.contiguous()}


@equivalent
def strided_copy(x, axes, **_):
    """For a transposition."""
    return lambda: {"out": x.permute(axes).contiguous()}
