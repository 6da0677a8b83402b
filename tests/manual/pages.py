"""The README and the pages of the manual, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
TUTORIAL = PAGES[ROOT / "docs" / "tutorial.md"]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text, *programs):
    """For each of its shell blocks that starts any of these programs, the lines that do. The tutorial's are one."""
    line = re.compile(rf"^(?:{'|'.join(programs)}) .*", re.MULTILINE)
    found = ["".join(blocks(text, "sh"))] if text == TUTORIAL else blocks(text, "sh")
    return list(filter(None, (line.findall(block.replace("\\\n", "")) for block in found)))
