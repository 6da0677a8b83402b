import json

import pytest

from profiling import generation


@pytest.mark.slow
@pytest.mark.parametrize("flags", generation.BASES, ids=str)
def test_a_step_of_8_rows_moves_little_more_than_the_weights_and_the_cache(flags):
    stored, moved, waits = generation.counted("Qwen3-4B", 8, 1024, **flags)
    assert 0.95 * stored < moved < 1.3 * stored
    assert waits < 0.2


@pytest.mark.peers
def test_greedy_answers_are_those_of_transformers(capsys):
    generation.main(
        ["--shape=toy", "--device=cpu", "--prompts=5", "--rows=2", "--max-tokens=6", "--rounds=1", "--json"]
    )
    found = json.loads(capsys.readouterr().out)
    assert (found["tokens"], found["same"]) == (30, 5)
