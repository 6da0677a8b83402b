"""What the commands say of a table whose columns have a person's own names."""

from pathlib import Path

import pytest

import gpudrop as gd
from tests.data.tools import write
from tests.formats.tools import write_base

ROWS = "Message,Right Trade,Cost (net)\n" + "".join(f"Tap {n} drips.,Plumber,{n}\n" for n in range(12))


def test_data_shows_the_prompts_that_are_to_be_answered(gpudrop):
    write(Path("a.csv"), ROWS)
    said = gpudrop("data a.csv --model bridge --prompt-field Message --objective grpo --reward exact").out
    assert "Tap 0 drips." in said
    assert "prompts in 'Message'" in said
    said = gpudrop("data a.csv --model bridge --prompt-field Message --completion-field 'Right Trade'").out
    assert "prompts and answers in 'Message' and 'Right Trade'" in said


def test_a_reward_is_told_how_to_take_a_column_with_a_space(tmp_path):
    path = write(tmp_path / "a.csv", ROWS)
    write_base(tmp_path / "base", context=32)
    with pytest.raises(gd.InputError, match=r'take `\*\*columns` and use columns\["Right Trade"\]'):
        gd.generate(tmp_path / "base", path, prompt_field="Message", reward=lambda right_trade: [0])
