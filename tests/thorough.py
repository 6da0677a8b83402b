"""The slow tests that `make test-thorough` runs, and `make test` and CI leave out to keep within their time.

Most repeat a quicker test on further cards, ranks or moments, or check the tests and benchmarks themselves.
"""

import re

# For each file, patterns for its tests' names with their parameters.
SLOW = {
    "autograd/test_recompute.py": ["no_bit_of_a_run.*cuda.*(float64|explicit)"],
    "backend/cuda/test_every_card.py": [r"fits_the_card.*\[(75|80|89|90|120)\]"],
    "backend/test_cuda_matches_numpy.py": ["other_cards", r"float64-attention-([123][0-9])\]"],
    "cli/test_lost_output.py": [r"\[resume"],
    "dropout/test_sites.py": [r"every_kernel.*\[(96|128|256)", "other_tiles"],
    "emulator/selftests/test_nccl.py": [""],
    "faults/test_faults.py": ["a_sample_of", "a_survivor_fails"],
    "manual/test_samples.py": [r"\[ranks-"],
    "memory/test_footprint.py": [r"within_1_percent.*work([0-24-8]|1[1-3])\]"],
    "offload/test_bits.py": [
        "every_combination",
        "other_kinds",
        r"qlora\[all",
        r"pinning_fails.*\[qlora",
        r"copies_run\[1",
    ],
    "offload/test_plan.py": [
        r"within_1_percent.*work[35]",
        r"emulator_s_schedule\[work2",
        r"fewest_bytes.*\[0.(99|45)",
        r"billions.*job[13]",
        "table_of_cards",
    ],
    "offload/test_runs.py": [r"two_ranks.*\[(full-masters|full-all-0|qlora-gradients|qlora-all-None)"],
    "offload/test_streams.py": ["qlora"],
    "parallel/test_cut.py": ["blocks3-cuda", r"replays_across.*\[cuda"],
    "parallel/test_failures.py": [
        "terminate",
        "hang-up",
        "0-start",
        "1-start",
        "is_stuck",
        "gathering",
        "writing",
    ],
    "parallel/test_muon.py": ["config2-cuda"],
    "parallel/test_nccl.py": ["outlasts"],
    "parallel/test_plan.py": [r"\[[34]-None", "muon"],
    "parallel/test_runs.py": [
        r"\[[34]-None",
        "may_change_its_ranks",
        "each_family.*(-cuda|llama|mistral|phi3|smollm3|qwen2)",
    ],
    "parallel/test_sharding.py": [r"\[4-"],
    "peers/test_llama_cpp.py": ["smollm2_in_q8_0"],
    "profiling/test_attention.py": ["three_quarters", r"twice_as_long\[(32|96|128|256)"],
    "profiling/test_counts.py": ["a_qwen3_block", "keeps_to_its_budgets"],
    "profiling/test_gpu_check.py": ["the_whole_check"],
    "profiling/test_ranks.py": [""],
    "released/test_released_examples.py": ["still_learns_its_facts"],
    "runs/test_adapters.py": [r"two_ranks_and_cut\[None", "muon"],
    "runs/test_device_memory.py": ["any_allocation_can_fail"],
    "runs/test_dropout.py": [r"branched\[cuda"],
    "runs/test_failures.py": ["at_any_call", "death_at_any_write"],
    "runs/test_fuzz.py": ["SHA256SUMS", r"\.safetensors", "state"],
    "runs/test_plan.py": ["the_manual_s_figures", "free_memory_raises"],
    "selfcheck/test_doctor.py": [r"checking_all_forms.*\[75\]"],
    "selfcheck/test_before_training.py": ["compiles_just.*(tiny|float16-bridge)"],
    "training/test_capture.py": ["the_bits_of_eager_steps.*(float64|-float16)"],
    "training/test_mixed_precision.py": ["follows_within.*cuda"],
    "test_examples.py": ["test_fine_tune"],
    "test_planted_faults.py": ["is_caught"],
}


def lists(test: str) -> bool:
    file, _, name = test.removeprefix("tests/").partition("::")
    return any(re.search(pattern, name) for pattern in SLOW.get(file, ()))
