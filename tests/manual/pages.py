"""The README and the pages of the manual, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
TUTORIAL = PAGES[ROOT / "docs" / "tutorial.md"]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def saved_files(text):
    """By name, the Python blocks that the reader is told to save."""
    return dict(re.findall(r"Save this as `(\S+)`[^`]*```python\n(.*?)```", text, re.DOTALL))
