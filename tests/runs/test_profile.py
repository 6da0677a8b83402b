import re

import pytest

import gpudrop as gd
from gpudrop.backend import watch
from tests.runs.tools import outcome


def calls(printed):
    return {
        name: int(count) for name, count in re.findall(r"^(\S.*?) +(\d+) +[\d,.]+ +[\d.]+%$", printed, re.M)
    }


def test_a_profile_counts_an_update_by_op_and_by_block_and_changes_no_bit(train, device, capsys):
    settings = {"device": device, "dropout": 0.1, "every": 2, "batch": 1, "eval_every": 2, "steps": 5}
    assert outcome(train(profile=True, **settings)) == outcome(train(**settings))
    printed = capsys.readouterr().out
    assert printed.count("from updates 2 to 4") == 1
    by_op, by_block = map(calls, printed.split("\n\n")[1:])
    assert (by_op["attention"], by_op["attention_backward"], by_op["adamw"]) == (4, 4, 1)
    assert {"block 0", "block 1", "loss", "optimizer"} <= by_block.keys()
    assert sum(by_op.values()) == sum(by_block.values())
    assert not watch.is_watched()


def test_a_region_of_one_s_own_holds_its_forward_and_its_backward(train, capsys):
    class Block(gd.Block):
        def forward(self, x, tokens):
            x = super().forward(x, tokens).value
            with gd.region("squash"):
                return gd.tanh(x)

    train(code=lambda config: gd.Transformer(config, Block), profile=True, steps=1)
    assert calls(capsys.readouterr().out)["block 1 / squash"] == 2


def test_a_config_file_may_ask_for_it(train, tmp_path, capsys):
    (config := tmp_path / "run.toml").write_text("profile = true")
    train(config=config)
    assert "matmul" in calls(capsys.readouterr().out)
    config.write_text("profile = 'yes'")
    with pytest.raises(gd.InputError, match="at 'profile': --profile must be true or false"):
        train(config=config)
