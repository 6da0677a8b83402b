"""The tutorial, followed as a reader follows it, and what it says that they will see.

It needs only the standard library, and leaves to its caller where and how a command is run.
"""

import re

from tests.manual.pages import TUTORIAL, blocks, saved_files

FILES = saved_files(TUTORIAL)
COMMANDS = [line for block in blocks(TUTORIAL, "sh") for line in block.splitlines()]
QUESTION = re.search(r'^ollama run shop "(.*)"$', TUTORIAL, re.MULTILINE)[1]
ANSWER = re.search(r"The likeliest answer is `(.*?)`", TUTORIAL)[1]


def save_files(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text, "utf-8")


def follow(folder, run):
    """`run(line)` types a line into a shell in that folder, and returns its standard output if it succeeds.

    Each line begins with `python`, `gpudrop` or `ollama`. What Ollama says is drawn at random, and not checked.
    """
    save_files(folder)
    printed = {}
    for line in COMMANDS:
        printed[line] = run(line)
        print(f"$ {line}\n{printed[line]}")  # for the report of a failure

    def output(beginning):
        (found,) = (text for line, text in printed.items() if line.startswith(beginning))
        return found

    assert "«" + re.search("between « and », such as `(.*?)`", TUTORIAL)[1] in output("gpudrop data")
    losses = re.search(r"validation loss ([\d.]+), from ([\d.]+)", output("gpudrop train replies.csv"))
    first, last = re.search(r"falls from (.*?) to (.*?)\.\s", TUTORIAL).groups()
    assert (_holds(first, losses[2]), _holds(last, losses[1])) == (True, True), losses[0]
    table = re.findall(r"^\| `(\S+)` \| (.*) \|$", TUTORIAL, re.MULTILINE)
    assert len(table) == 4
    for model, claims in table:
        scores = output(f"gpudrop generate {model} ")
        for figure, claim in zip(re.findall(r"reward_\w+ +(\S+)", scores), claims.split(" | "), strict=True):
            assert _holds(claim, figure), f"{model}: {scores}"
    assert f"one file of {(folder / 'shop.gguf').stat().st_size / 1e6:.0f} MB" in TUTORIAL
    return printed


def _holds(claim, figure):
    side, bound = claim.split()
    return {"over": float(figure) > float(bound), "under": float(figure) < float(bound)}[side]
