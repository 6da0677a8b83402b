"""The tests must be able to fail: each fault is planted in a copy of the package, and a named test catches it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GROUPS, DROPOUT = "tests/training/test_groups.py::", "tests/dropout/test_dropout.py::"
MERGE = "tests/backend/test_softmax.py::test_split_decoding_gives_the_plain_softmax"

FAULTS = {
    "not dividing": (
        ("gpudrop/training/updater.py", "[self.loss_weight(group.count)", "[self.loss_weight(1)"),
        GROUPS + "test_a_group_divides_once_by_its_targets[cpu-4]",
    ),
    "dividing by N in a short group": (
        (
            "gpudrop/training/updater.py",
            "[self.loss_weight(group.count)",
            "[self.loss_weight(group.count) * (group.every / group.microbatches)",
        ),
        GROUPS + "test_seven_microbatches_in_fours_make_two_rightly_scaled_updates[cpu]",
    ),
    "updating every step": (
        ("gpudrop/training/updater.py", "group.microbatches == group.every", "group.microbatches"),
        GROUPS + "test_the_optimizer_and_the_schedule_move_once_a_group[cpu]",
    ),
    "not counting": (
        ("gpudrop/training/updater.py", "self.microbatches += 1", "self.microbatches = 1"),
        GROUPS + "test_the_optimizer_and_the_schedule_move_once_a_group[cpu]",
    ),
    "redrawing in backward": (
        (
            "gpudrop/autograd/masks.py",
            "through, self.cursor, self.mask)",
            "through, self.cursor, self.mask._replace(offset=self.mask.offset + g.size))",
        ),
        DROPOUT + "test_masks_outputs_and_gradients_have_the_published_bits[cpu-fused]",
    ),
    "> for >= in NumPy": (
        ("gpudrop/backend/cpu/dropout.py", ">= np.uint64(threshold)", "> np.uint64(threshold)"),
        DROPOUT + "test_equality_keeps[cpu-half-fused]",
    ),
    "> for >= in CUDA": (
        ("kernels/common/random.cuh", ">= threshold", "> threshold"),
        DROPOUT + "test_equality_keeps[cuda-half-fused]",
    ),
    "publishing the cursor early": (
        (
            "gpudrop/dropout/stream.py",
            "words.check_finite()",
            "self._cursor = words.position; words.check_finite()",
        ),
        "tests/model/test_decoder.py::test_a_failure_in_the_last_layer_leaves_everything_as_it_was[cpu-fused]",
    ),
    "the sites in another order": (
        ("gpudrop/model/network.py", "zip(self._sites, draws", "zip(self._sites[::-1], draws"),
        "tests/model/test_decoder.py::test_each_ticket_names_the_site_that_used_its_mask[cpu]",
    ),
    "a merge without its correction in NumPy": (
        ("gpudrop/backend/cpu/softmax.py", "+= theirs * later.total", "+= later.total"),
        MERGE + "[cpu]",
    ),
    "a merge without its correction in CUDA": (
        ("kernels/common/softmax.cuh", "+= theirs * later_total", "+= later_total"),
        MERGE + "[cuda]",
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, tmp_path):
    (file, right, wrong), test = FAULTS[name]
    for folder in ("gpudrop", "kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    source = (tmp_path / file).read_text("utf-8")
    assert source.count(right) == 1
    (tmp_path / file).write_text(source.replace(right, wrong), "utf-8")
    options = ["-q", "-p", "no:cacheprovider", "-o", f"pythonpath='{tmp_path}' '{ROOT}'"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, test], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout + result.stderr
    assert "AssertionError" in result.stdout, "the test must fail on a wrong result, not on a crash"
