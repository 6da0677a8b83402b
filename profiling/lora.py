"""python -m profiling.lora --device cpu: LoRA and QLoRA against PEFT, side by side as in `profiling.updates`.

The rank is 16, on all seven matrices. Both sides load one random base and adapter, so nothing is downloaded.
Int8 takes its turns with our NF4 and with both unquantized sides.
"""

import argparse
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gpudrop as gd
from gpudrop.backend.select import select
from profiling.lines import update_line
from profiling.timing import show, torch_for
from profiling.updates import OURS, Ours, side_by_side
from profiling.workload import CLIP, LR, WORKLOADS

USUAL = {"cpu": "smollm2-135m-short", "cuda": "qwen2.5-0.5b"}
METHODS = {"LoRA": None, "QLoRA": "nf4", "int8": "int8"}
INT8_TOLERANCES = {"unquantized": 0.05, "PEFT": 0.05, "NF4": 0.5}  # of the others' first losses and norms


class Peft:
    """As its manual sets it up, with transformers' own loss and PyTorch's fused attention and AdamW."""

    def __init__(self, workload, folder, backend, quantize):
        import torch
        from peft import PeftModel
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        self.torch, self.workload, self.device = torch, workload, backend.name
        dtype, options = getattr(torch, backend.default_dtype.name), {"device_map": backend.name}
        if quantize:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type=quantize,
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
            )
        base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=dtype, **options)
        self.model = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).train()
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=LR, fused=True)

    def update(self, number):
        total, every = 0, self.workload.every
        for index in range(every):
            ids = self.torch.tensor(self.workload.microbatch(number, index), device=self.device)
            inputs, targets = ids[:, :-1], ids[:, 1:].contiguous()
            loss = self.model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss / every
            loss.backward()
            total += loss.detach()
        norm = self.torch.nn.utils.clip_grad_norm_(self.trained, CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [total.item(), norm.item()]


def write_files(workload, folder):
    workload.model("cpu").save(folder / "saved")
    base = gd.export(folder / "saved", folder / "base")
    gd.load(base, device="cpu", lora=gd.LoRA(16)).save(folder / "ours")
    gd.export(folder / "ours", folder / "adapter", format="peft")


def ours(workload, folder, backend, quantize):
    return Ours(workload, backend.name, model=gd.load(folder / "adapter", device=backend, quantize=quantize))


def compare(name, backend, methods, rounds):
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as scratch:
        write_files(workload, folder := Path(scratch))
        for method in methods:
            given, quantize, tolerances = (workload, folder, backend), METHODS[method], {}
            sides = {OURS: partial(ours, *given, quantize)}
            if quantize == "int8":
                sides |= {"unquantized": partial(ours, *given, None), "NF4": partial(ours, *given, "nf4")}
                quantize, tolerances = None, INT8_TOLERANCES
            if torch_for(backend) and find_spec("peft") and (not quantize or find_spec("bitsandbytes")):
                sides["PEFT"] = partial(Peft, *given, quantize)
            yield from side_by_side(f"{name}, {method}", workload, sides, backend, rounds, tolerances)


def main():
    parser = argparse.ArgumentParser("python -m profiling.lora", description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=USUAL, default="cuda")
    parser.add_argument("--shape", choices=WORKLOADS, help="default: the device's usual one")
    parser.add_argument("--method", choices=METHODS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    backend, name = select(options.device), options.shape or USUAL[options.device]
    show(
        backend,
        compare(name, backend, options.method or METHODS, options.rounds),
        update_line,
        as_json=options.json,
    )


if __name__ == "__main__":
    main()
