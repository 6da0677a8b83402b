"""Each refusal that gives advice: how a person meets it, and each way to follow the advice.

A step is a command line that must succeed, or a function. In a way's steps, `{line}` is the command that was refused,
and `{0}`, `{1}` and so on are what stood at each `…` of what it said.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.data.tools import chat, jsonl, write
from tests.formats.tools import write_base, write_untaught
from tests.runs.tools import BOOK, edit_json
from tests.support import EXAMPLES


class Refusal(NamedTuple):
    says: str
    line: str
    ways: list  # each a step, or a tuple of them
    before: tuple = ()


def furnish():
    """The files that every case finds in its folder."""
    write(Path("book.txt"), BOOK)
    write(Path("short.txt"), "a short text")
    write(Path("cp1252.txt"), "café au lait\n".encode("cp1252") * 30)
    write(Path("chats.jsonl"), jsonl(chat(f"{n}?", "the end") for n in range(12)))
    write(Path("one.jsonl"), jsonl([{"prompt": "a", "completion": "b"}]))
    write(Path("long.jsonl"), jsonl([{"prompt": f"{n}" * 30, "completion": "b"} for n in range(10)]))
    write(Path("odd.jsonl"), jsonl([{"ask": f"{n}?", "tell": f"it is number {n}"} for n in range(20)]))
    write(Path("half.jsonl"), jsonl([{"prompt": f"{n}?", "tell": f"it is number {n}"} for n in range(20)]))
    np.save("ids.npy", np.arange(400) % 90)
    write(Path("mine/block.py"), (EXAMPLES / "own_block.py").read_text())
    write(Path("mine/focal.py"), (EXAMPLES / "own_objective.py").read_text())
    write_base(Path("base"), context=32)


def move(source, target):
    return partial(shutil.move, source, target)


def remove(folder):
    return partial(shutil.rmtree, folder)


def link(name, target):
    return lambda: Path(name).symlink_to(target)


def text(name, content):
    return partial(write, Path(name), content)


def edit_lines(change):
    def edit():
        lines = (journal := Path("run/metrics.jsonl")).read_text().splitlines(keepends=True)
        journal.write_text("".join(change(lines)))

    return edit


def older_numpy():
    edit_json(Path("run/run.json"), lambda record: record["environment"].update(NumPy="1.0"))


READS = """
import gpudrop as gd

class Plain(gd.FeedForward):
    def forward(self, x):
        x = x[..., :10]
        return {}

def block(config):
    block = gd.Block(config)
    block.feed_forward = Plain(config).named("")
    return block

def build(config):
    return gd.Transformer(config, block)
"""
TOY = "--model bridge --device cpu --steps 2"
TUNE = "--model base --device cpu --steps 2"
CODE = "--code mine/block.py"
FOCAL = "--objective mine/focal.py"
RUN = f"train book.txt {TOY} --out run"
STOPPED = f"{RUN} --stop-after 1"
OWN = f"train book.txt {TOY} {CODE} --out run"
ADAPTED = f"train book.txt {TUNE} --lora 2 --out run"
OF_IDS = f"train ids.npy {TOY} --out run"
MOVED = move("book.txt", "moved.txt")
TEXT = "--device cpu --max-tokens 2"
OWN_TEMPLATE = text("own.jinja", "{% for m in messages %}{{ m.content }}|{% endfor %}")

ASKED = {"question": "Why?", "answer": "The tide."}
REWARD = text("rewards.py", "def reward(completions):\n    return list(map(len, completions))")
PAIR = {"question": "Why?", "chosen": "The tide.", "rejected": "No."}
# A command, what it says of a file of one such record, and the ways on.
OF_RECORDS = [
    (
        f"train {TOY} chats.jsonl",
        "; to learn the chosen ones, give --objective sft",
        PAIR,
        ["{line} --objective sft"],
    ),
    (
        f"train {TOY}",
        "only the better one, give --objective sft",
        ASKED | {"rejected": "No."},
        ["{line} --objective sft"],
    ),
    *(
        (command, "; to learn the rest, give --ignore …", ASKED | {"image": "a.png"}, ["{line} --ignore {0}"])
        for command in (f"train {TOY}", "eval base --device cpu")
    ),
    (
        f"train {TOY}",
        " may be it; give --prompt-field …, or if the two texts are whole, --ignore …",
        {"Tenant's Message": "Why?", "chosen": "It is the tide.", "rejected": "It is not."},
        ["{line} --prompt-field {0}", "{line} --ignore {1}"],
    ),
    (
        "data",
        "; choose with --…-field … or --…-field …",
        ASKED | {"solution": "The moon."},
        ["{line} --{0}-field {1}", "{line} --{2}-field {3}"],
    ),
    (
        "generate base --max-tokens 1 --out answers.jsonl",
        "or part of the prompt; choose with --completion-field … or --prompt-field …",
        {"Prompt": "Why?", "text": "The tide."},
        ["{line} --completion-field {0}", "{line} --prompt-field {1}"],
    ),
    (
        "data",
        "; give --prompt-field … --completion-field … if the text is the answer, or --text-field … to learn it alone",
        {"Prompt": "Why?", "text": "The tide. " * 9},
        ["{line} --prompt-field {0} --completion-field {1}", "{line} --text-field {2}"],
    ),
    (
        "data",
        "or if a model is to repeat the prompt, give --completion-field …",
        {"prompt": "Why?", "Response": "Why? The tide."},
        ["{line} --completion-field {0}"],
    ),
    *(
        ("data", f"{says} --ignore …{end}", record, ["{line} --ignore {0}"])
        for says, end, record in (
            ("; put it in one of them, or give", "", chat("Why?", "The tide.") | {"context": "A bay."}),
            ("; to leave it out, give", "", ASKED | {"history": "Long."}),
            ("; to leave it out, give", "", ASKED | {"tools": "A rope."}),
            ("; to leave such parts out, give", "", chat([{"text": "Why?"}, {"type": "map"}], "The tide.")),
            (" is not to be learned, or give", " to learn all", ASKED | {"label": 0}),
            (
                "; to learn every answer in full, give",
                "",
                {
                    "prompt": "Why?",
                    "completion": {"role": "assistant", "content": "The tide.", "weight": 0.5},
                },
            ),
        )
    ),
]

OF_RUNS = [
    Refusal(
        "is already in use; give --out a new or empty folder, or go on with `…`",
        RUN,
        ["{line} --out other", "{0}"],
        (STOPPED,),
    ),
    Refusal(
        "is already in use; give --out a new or empty folder\n", f"{RUN} --out mine", ["{line} --out other"]
    ),
    Refusal(", or go on with `…`", f"{RUN} {FOCAL}", ["{0}"], (f"{STOPPED} {FOCAL}",)),
    *(
        Refusal(
            "; if you trust it, give that with --objective",
            line,
            [f"{{line}} {FOCAL}"],
            (f"{STOPPED} {FOCAL}",),
        )
        for line in ("resume run", "replay run --step 1", "train --from run")
    ),
    Refusal(
        "; give that with --reward",
        "resume run",
        ["{line} --reward rewards.py"],
        (REWARD, f"train chats.jsonl {TUNE} --reward rewards.py --max-tokens 2 --out run --stop-after 1"),
    ),
    Refusal(
        "to dpo; fine-tune it with --model in place of --from",
        "train pairs.jsonl --from run --steps 4",
        ["train pairs.jsonl --model run --steps 1 --val-fraction 0 --context 32"],
        (f"train chats.jsonl {TUNE} --out run", text("pairs.jsonl", jsonl([PAIR]))),
    ),
    Refusal(", or go on with `…`", OWN, ["{0}"], (f"{OWN} --stop-after 1",)),
    Refusal(
        "has no complete snapshot; `…` trains it anew",
        "eval run",
        [("{0}", "{line}")],
        (RUN, remove("run/snapshots")),
    ),
    Refusal(
        "has no complete snapshot; `…` trains it anew",
        "eval run --code block.py",
        [("{0}", "{line}")],
        (OWN, remove("run/snapshots"), move("mine/block.py", "block.py")),
    ),
    Refusal(
        "; `…` shows where they began, and a lower --lr or a longer --warmup may avoid them",
        f"{OWN} --lr 1e300",
        ["{0}", "{line} --lr 0.1 --out other"],
    ),
    Refusal(
        "; to go on anyway, add --allow-drift",
        f"resume run --data moved.txt {CODE}",
        ["{line} --allow-drift"],
        (f"{OWN} --stop-after 1", MOVED, older_numpy),
    ),
    *(
        Refusal("; say where it is with --data", line, ["{line} --data moved.txt"], (STOPPED, MOVED))
        for line in ("resume run", "replay run --step 1")
    ),
    Refusal(
        "; give --data the run's own files, in their original order",
        "resume run",
        ["{line} --data moved.txt"],
        (STOPPED, MOVED, text("book.txt", BOOK.upper())),
    ),
    Refusal(
        "; paths of data go after --data",
        "resume run moved.txt",
        ["resume run --data moved.txt"],
        (STOPPED, MOVED),
    ),
    Refusal(
        "; to change it from here on, use `…` in place of `resume`",
        "resume run --steps 3",
        ["{0} run --steps 3"],
        (RUN,),
    ),
    Refusal(
        "; train a new run to change it",
        "resume run --freeze embedding",
        [f"{RUN} --freeze embedding --out other"],
        (RUN,),
    ),
    *(
        Refusal("; give that with --code", line, [f"{{line}} {CODE}"], (f"{OWN} --stop-after 1",))
        for line in (
            "resume run",
            "replay run --step 1",
            "eval run",
            f"sample run {TEXT}",
            "train --from run",
            "train book.txt --model run --steps 1",
            "plan --from run",
            "data --from run",
        )
    ),
    Refusal(", so leave --code out", f"resume run {CODE}", ["resume run"], (STOPPED,)),
    Refusal(
        "give --code once for both runs, or once for each",
        f"diff run run {CODE} {CODE} {CODE}",
        [f"diff run run {CODE}", f"diff run run {CODE} {CODE}"],
        (OWN,),
    ),
    Refusal(
        "; mend that line or remove it",
        "resume run",
        [(edit_lines(lambda lines: lines[1:]), "{line}")],
        (STOPPED, edit_lines(lambda lines: ["{torn\n", *lines[1:]])),
    ),
    Refusal(
        "is out of order; remove that line",
        "replay run --step 2",
        [(edit_lines(lambda lines: lines[1:]), "{line}")],
        (RUN, edit_lines(lambda lines: [lines[0], *lines])),
    ),
    Refusal(
        "has saved no update yet; go on with `…`",
        "eval run@best",
        [("{0}", "{line}")],
        (STOPPED, remove("run/snapshots/00000001")),
    ),
    Refusal(
        "; to cut the examples to that, give --context 32, which cuts",
        f"train long.jsonl {TUNE} --val-fraction 0",
        ["{line} --context 32"],
        (text("long.jsonl", jsonl([{"prompt": "a", "completion": "b c " * 99}])),),
    ),
    *(
        Refusal("takes a whole run; leave @best out", line.format("@best"), [line.format("")], (STOPPED,))
        for line in ("resume run{}", "replay run{} --step 1")
    ),
    Refusal(
        "; those of run are …, ",
        "train --from run/snapshots/00000007",
        ["train --from run/snapshots/{0}"],
        (STOPPED,),
    ),
    Refusal(", so leave @best out", "eval base@best book.txt", ["eval base book.txt"]),
]

OF_BRANCHES = [
    *(
        Refusal("so none is left; ask for more, as with `…`", line, ["{line} {0}"], (OWN, MOVED))
        for line in (f"train moved.txt --from run {CODE}",)
    ),
    Refusal(
        "so none is left; ask for more, as with `…`",
        "train --from run --epochs 1",
        ["{line} {0}"],
        (f"{RUN} --batch 32 --steps 5",),
    ),
    Refusal(
        "; any other model is fine-tuned with --model",
        "train book.txt --from base",
        [f"train book.txt {TUNE}"],
    ),
    *(
        Refusal(
            ", or fine-tune the weights alone on your DATA, with --model in place of --from",
            f"train --from run {flag}",
            ["train --from run", f"train book.txt --model run {flag} --steps 1"],
            (STOPPED,),
        )
        for flag in ("--lora 2 --quantize nf4", "--freeze embedding")
    ),
    *(
        Refusal(
            "--from keeps the original run's …; leave that out\n",
            f"train --from run {flag}",
            ["train --from run"],
            (f"{run} --stop-after 1",),
        )
        for run, flag in ((RUN, "--tokenizer bpe"), (RUN, "--quantize nf4"), (ADAPTED, "--lora 4"))
    ),
    Refusal(
        "; fine-tune it with --model in place of --from",
        "train chats.jsonl --from run --context 32 --steps 3",
        ["train chats.jsonl --model run --context 32 --steps 3"],
        (RUN,),
    ),
    Refusal(
        ", so leave --lora-dropout out",
        "train --from run --lora-dropout 0.1",
        ["train --from run"],
        (STOPPED,),
    ),
    Refusal("; name it as DATA where it is now", "train --from run", ["{line} moved.txt"], (STOPPED, MOVED)),
    Refusal(
        "; name it as DATA to train on it as it is now",
        "train --from run",
        ["{line} book.txt"],
        (STOPPED, text("book.txt", BOOK.upper())),
    ),
    Refusal(
        "; say where it is with --val",
        "train --from run",
        ["{line} --val moved.txt"],
        (f"{STOPPED} --val short.txt", move("short.txt", "moved.txt")),
    ),
    Refusal(
        "; put it back, or a link to it",
        "replay branch --step 1",
        [(link("run", "aside"), "{line}")],
        (STOPPED, "train --from run --out branch", move("run", "aside")),
    ),
]

OF_SETTINGS = [
    Refusal(
        "; use --model laptop --every 64 … in its place",
        "plan --resource-profile 8gb-gpu-core --dropout 0.1 --attention-dropout 1:0,9:0.1",
        ["plan --model laptop --every 64 {0}"],
    ),
    Refusal(
        "; add --optimizer muon, or set AdamW's with --beta1",
        f"{RUN} --momentum 0.8",
        ["{line} --optimizer muon", f"{RUN} --beta1 0.8"],
    ),
    Refusal(
        "; use a smaller --batch with a larger --every",
        "plan --model bridge --batch 1000000",
        ["{line} --batch 10 --every 100000"],
    ),
    Refusal(
        "; multiply by it with its Linear's `product(x)`, or leave it out of --lora-targets",
        f"train book.txt {TUNE} --lora 2 --code reads.py",
        ["{line} --lora-targets query", (text("reads.py", READS.format("self.down.product(x)")), "{line}")],
        (text("reads.py", READS.format("x @ self.down.weights[0]")),),
    ),
    Refusal(
        "; the nearest is …", f"{RUN} --batch 3 --tokens-per-update 100", ["{line} --tokens-per-update {0}"]
    ),
    Refusal(
        "; it takes a pattern for names such as …, ", f"{RUN} --freeze embeding", [f"{RUN} --freeze {{0}}"]
    ),
    Refusal(
        ", or give --lora 16 in its place",
        "train chats.jsonl --model untaught --device cpu --steps 1 --freeze embedding",
        [f"train chats.jsonl --model untaught --device cpu --steps 1{flag}" for flag in ("", " --lora 16")],
        (partial(write_untaught, Path("untaught"), tied=True, context=32),),
    ),
    Refusal("the model's are …, ", f"{ADAPTED} --lora-targets quer", ["{line} --lora-targets {0}"]),
    Refusal("goes with --lora, as in `…`", f"train book.txt {TUNE} --quantize nf4", ["{line} {0}"]),
    Refusal(
        "goes with --lora, as in `…`, and with a --model to adapt",
        f"{RUN} --quantize nf4",
        ["{line} {0} --model base"],
    ),
    Refusal("is a preset; name one with --model", f"{RUN} --lora 2", ["{line} --model base"]),
    Refusal(
        "; leave … out to train it further, or export it, which merges it, and adapt that",
        "train book.txt --model run --steps 1 --lora 4",
        ["train book.txt --model run --steps 1", ("export run merged", "{line} --model merged")],
        (ADAPTED,),
    ),
    Refusal(
        ", so leave --tokenizer out", f"train book.txt {TUNE} --tokenizer bytes", [f"train book.txt {TUNE}"]
    ),
    Refusal(
        "; leave that out of the shape",
        f"train book.txt {TUNE} --config run.toml",
        [(text("run.toml", "[shape]\nwidth = 12"), "{line}")],
        (text("run.toml", "[shape]\nwidth = 12\nlayers = 3"),),
    ),
    Refusal("; launch it with `…`", f"train book.txt {TUNE} --cut 1:2", ["{0} gpudrop {line}"]),
]

OF_MEMORY = [
    *(
        Refusal(
            "; it fits with …", f"train book.txt --model tiny --device cpu --steps 1 {flags}", ["{line} {0}"]
        )
        for flags in ("--memory 30MB --batch 8 --recompute none",)
    ),
    Refusal(
        "; it fits with …, if you use `train --from` in place of `resume`",
        "resume run --memory 20MB",
        ["train --from run --memory 20MB {0}"],
        (f"{STOPPED} --model tiny --batch 32",),
    ),
    Refusal("; choose a smaller --model", f"{RUN} --model tiny --memory 2MB", ["{line} --model bridge"]),
]

_READERS = (f"train {TUNE}", "data --model base", "eval base")
OF_DATA = [
    Refusal(
        "; give --mix one for each, or --mix none",
        f"train book.txt chats.jsonl {TOY} --mix 1,2,3",
        ["{line} --mix 1,2", "{line} --mix none"],
    ),
    *(
        refusal
        for command in _READERS
        for refusal in (
            Refusal(
                ", or for data give its --encoding, such as …",
                f"{command} cp1252.txt",
                ["{line} --encoding {0}"],
            ),
            Refusal(
                " its answer with --prompt-field and --completion-field, or a field of plain text with --text-field",
                f"{command} odd.jsonl",
                ["{line} --prompt-field ask --completion-field tell", "{line} --text-field tell"],
            ),
            Refusal(
                "; name it with --…-field, or a field of plain text with --text-field",
                f"{command} half.jsonl",
                ["{line} --{0}-field tell", "{line} --text-field tell"],
            ),
            Refusal(
                "; give a larger --context", f"{command} long.jsonl --context 8", ["{line} --context 48"]
            ),
        )
    ),
    *(
        Refusal(says, f"{command} some.jsonl", ways, (text("some.jsonl", jsonl([record] * 9)),))
        for command, says, record, ways in OF_RECORDS
    ),
    Refusal(
        "; if it is prose and no table, rename it …",
        "data book.csv",
        [(move("book.csv", "book.txt"), "data {0}")],
        (move("book.txt", "book.csv"),),
    ),
    Refusal(
        "give --text-field, or else --prompt-field and --completion-field",
        f"train odd.jsonl {TOY} --text-field tell --prompt-field ask",
        [f"train odd.jsonl {TOY} --text-field tell"],
    ),
    Refusal(
        "; give more records, or --val-fraction 0", f"train one.jsonl {TOY}", ["{line} --val-fraction 0"]
    ),
    Refusal("; give more text, or a smaller --context", f"train short.txt {TOY}", ["{line} --context 4"]),
    Refusal(
        "a larger --val-fraction, or 0 for none",
        f"{RUN} --val-fraction 0.001",
        ["{line} --val-fraction 0.01", "{line} --val-fraction 0"],
    ),
    Refusal(
        "; give --tokenizer the one that made it", f"{OF_IDS} --tokenizer bpe", ["{line} --tokenizer base"]
    ),
    Refusal(
        "only with the --tokenizer that made the tokens", f"{OF_IDS} book.txt", ["{line} --tokenizer base"]
    ),
]

OF_MODELS = [
    Refusal(
        "name the DATA to evaluate, or score its answers with `gpudrop generate --reward`",
        "eval run --device cpu",
        ["{line} chats.jsonl", f"generate run asked.jsonl --reward rewards.py {TEXT}"],
        (
            REWARD,
            text("asked.jsonl", jsonl({"prompt": f"{n}?"} for n in range(4))),
            f"train asked.jsonl {TUNE} --reward rewards.py --max-tokens 2 --val-fraction 0.25 --out run",
        ),
    ),
    *(
        Refusal(
            "; fine-tune it with the --tokenizer that made …",
            line.replace("MODEL", "run"),
            [
                (
                    "train ids.npy --model run --tokenizer bytes --steps 1 --out tuned",
                    way.replace("MODEL", "tuned"),
                )
            ],
            (OF_IDS,),
        )
        for line, way in (
            (f"sample MODEL {TEXT}",) * 2,
            ("export MODEL out.gguf",) * 2,
            (f"chat MODEL {TEXT}", f"sample MODEL {TEXT}"),
        )
    ),
    Refusal(
        "; give one with --chat-template, train it on `messages`, or have it go on with a text by `…`",
        f"chat run {CODE}",
        [
            "{0} --max-tokens 2",
            (OWN_TEMPLATE, f"{{line}} --chat-template own.jinja {TEXT}"),
            (
                f"train chats.jsonl --model run {CODE} --context 32 --steps 1 --out tuned",
                f"chat tuned {CODE} {TEXT}",
            ),
        ],
        (OWN,),
    ),
    Refusal(
        "; leave --chat out, give one with --chat-template, or train it on `messages`",
        f"sample run --chat {TEXT}",
        [f"sample run {TEXT}", (OWN_TEMPLATE, "{line} --chat-template own.jinja")],
        (RUN,),
    ),
    Refusal(
        "drops the system message; give a template that does not with --chat-template FILE, or leave --system out",
        f"chat run --system Kind. --chat-template last.jinja {TEXT}",
        [(OWN_TEMPLATE, "{line} --chat-template own.jinja"), f"chat run --chat-template last.jinja {TEXT}"],
        (RUN, text("last.jinja", "{{ messages[-1].content }}")),
    ),
    Refusal(
        "; give --out FILE.jsonl, or --reward",
        "generate base one.jsonl --max-tokens 1",
        ["{line} --out answers.jsonl", "{line} --reward exact"],
    ),
    Refusal(
        "are written as JSON lines; give --out …",
        "generate base one.jsonl --max-tokens 1 --out a.csv",
        ["{line} --out {0}"],
    ),
    Refusal(
        "; name the prompt's field with --prompt-field",
        "generate base odd.jsonl --max-tokens 1 --out answers.jsonl",
        ["{line} --prompt-field ask"],
    ),
    Refusal(
        "exists already; delete it, or give another --out",
        "generate base one.jsonl --max-tokens 1 --out short.txt",
        [(Path("short.txt").unlink, "{line}"), "{line} --out answers.jsonl"],
    ),
    Refusal(
        "to compare with; name its field with --completion-field",
        "generate base half.jsonl --max-tokens 1 --reward exact",
        ["{line} --completion-field tell"],
    ),
    Refusal("; name the text files to evaluate", "eval base", ["{line} book.txt"]),
    Refusal(
        "; say where it is with --base",
        "eval run",
        ["{line} --base aside"],
        (ADAPTED, move("base", "aside")),
    ),
    Refusal("so leave --base out", "eval base book.txt --base base", ["eval base book.txt"]),
    Refusal("so leave --base out", "resume run --base base", ["resume run"], (STOPPED,)),
    Refusal(
        "; --format peft is for a model that was trained with --lora",
        "export base out --format peft",
        [(ADAPTED, "export run out --format peft")],
    ),
    Refusal(
        "; name a .gguf file",
        "export run out --quantize q8_0",
        ["export run out.gguf --quantize q8_0"],
        (RUN,),
    ),
    Refusal(
        "; give that another name, or leave --format out",
        "export run out.gguf --format peft",
        ["export run out --format peft", "export run out.gguf"],
        (ADAPTED,),
    ),
    Refusal("; use one of …, ", "export run out.gguf --dtype float64", ["{line} --dtype {0}"], (RUN,)),
    Refusal(
        "; export to a new or empty folder",
        "export base mine",
        ["export base new", (remove("mine"), partial(Path.mkdir, Path("mine")), "{line}")],
    ),
]

REFUSALS = [*OF_RUNS, *OF_BRANCHES, *OF_SETTINGS, *OF_MEMORY, *OF_DATA, *OF_MODELS]
