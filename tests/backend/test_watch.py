from gpudrop.backend.watch import watching
from tests.support import BRIDGE_BATCH, bridge_trainer


def test_a_watcher_sees_each_op_once_in_its_phase_and_block(device):
    trainer, seen = bridge_trainer(device), []
    with watching(lambda op, arguments, place: seen.append((op.name, *place[-2:]))):
        trainer.step(BRIDGE_BATCH)
    assert [entry for entry in seen if "swiglu" in entry[0]] == [
        ("swiglu", "forward", "block 0"),
        ("swiglu", "forward", "block 1"),
        ("swiglu_backward", "backward", "block 1"),
        ("swiglu_backward", "backward", "block 0"),
    ]
    assert (seen[-1][0], seen[-1][-1]) == ("adamw", "optimizer")
