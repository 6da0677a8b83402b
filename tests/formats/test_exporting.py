"""What every format shares: where an export goes, the loss that it reports, and the tokenizer that it keeps."""

import itertools
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gpudrop as gd
from gpudrop import cli
from gpudrop.checkpoints import export
from gpudrop.checkpoints.models import open_model
from gpudrop.runs import loop
from tests.data.tools import PROSE, chat, jsonl, write
from tests.formats.tools import write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.runs.tools import column

# Each export is a fork, which dies before the first, second, third... call that changes a folder.
KILLER = """
import itertools, os, signal, sys
import gpudrop as gd

model, name = sys.argv[1:]
gd.export(model, f"whole/{name}")
for moment in itertools.count():
    if not os.fork():
        calls = itertools.count()
        def die(event, arguments):
            writes = event in ("os.mkdir", "os.rename") or event == "open" and str(arguments[1]).startswith("w")
            if writes and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        gd.export(model, f"{moment}/{name}")
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
print(moment)
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    data, base = write(folder / "a.txt", PROSE), write_random(folder / "base", as_ours(LIBRARIES["gpt2"]()))
    common = {"model": base, "context": 32, "steps": 4, "lr": 0.01, "val_fraction": 0.1, "device": "cpu"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "report", lambda run: None)
        gd.train(data, out=folder / "full", **common)
        gd.train(data, out=folder / "lora", lora=2, quantize="nf4", **common)
    return folder


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "report", lambda run: None)


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def losses(model, name, device="cpu", **flags):
    found = []
    gd.export(model, name, validate=lambda *two: found.extend(two), device=device, **flags)
    return found


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.slow
@pytest.mark.posix("they fork")
def test_an_export_that_is_killed_at_any_write_blocks_no_retry(made, name):
    ended = subprocess.run(
        [sys.executable, "-c", KILLER, made / "full", name], capture_output=True, text=True
    )
    assert int(ended.stdout) > 5, ended.stderr
    whole = contents("whole")
    for moment in map(str, range(int(ended.stdout))):
        assert not Path(moment, name).is_file()
        assert not Path(moment, name, "config.json").exists()
        gd.export(made / "full", Path(moment, name))
        assert contents(moment) == whole


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_one_killed_while_it_validates_is_finished_and_no_later_one_replaces_it(made, name):
    code = (
        "import os, sys, gpudrop; gpudrop.export(*sys.argv[1:], validate=lambda *_: os.kill(os.getpid(), 9))"
    )
    ended = subprocess.run([sys.executable, "-c", code, made / "lora", f"a/{name}"])
    assert abs(ended.returncode) == 9  # which Windows gives as the status
    gd.export(made / "lora", f"whole/{name}")
    for later in ("full", "lora"):
        with pytest.raises(gd.InputError, match="already in use"):
            gd.export(made / later, f"a/{name}")
    assert contents("a") == contents("whole")


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.posix("they limit a process's resources")
def test_a_write_that_the_disk_refuses_names_the_cause_and_leaves_nothing(made, name):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(gd.InputError, match=f"{name}.*File too large"):
            gd.export(made / "full", name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == []


@pytest.mark.parametrize("mine", ["tokenizer.json", "notes.txt"])
def test_a_retry_leaves_what_was_put_in_the_folder_meanwhile(made, mine):
    Path("out/export.partial").mkdir(parents=True)
    write(Path("out", mine), "mine")
    with pytest.raises(gd.InputError, match="already in use"):
        gd.export(made / "full", "out")
    assert {*os.listdir("out")} == {mine, "export.partial"}
    assert Path("out", mine).read_text() == "mine"


def test_the_current_folder_can_take_an_export_if_it_is_empty(made):
    gd.export(made / "full", ".")
    assert gd.load(".", device="cpu").parameters()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_a_second_export_is_refused_during_the_first_and_after_it(made, name, monkeypatch):
    def publish_after_another(first):
        with pytest.raises(gd.InputError, match="another process is exporting"):
            gd.export(made / "full", name)
        publish(first)

    publish = export.Export._publish
    monkeypatch.setattr(export.Export, "_publish", publish_after_another)
    gd.export(made / "lora", name)
    before = contents(".")
    with pytest.raises(gd.InputError, match="already in use"):
        gd.export(made / "lora", name)
    assert contents(".") == before


def test_a_failure_between_two_files_leaves_none(made, monkeypatch):
    calls, rename = itertools.count(), Path.rename

    def fail(path, target):
        if next(calls) == 3:
            raise OSError("the drive has gone")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail)
    with pytest.raises(gd.InputError, match="cannot export to out: the drive has gone"):
        gd.export(made / "full", "out")
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("run", "name", "flags", "least", "most"),
    [
        ("full", "out", {"dtype": "bfloat16"}, 1e-6, 0.02),
        ("full", "out.gguf", {"quantize": "q8_0"}, 1e-6, 0.02),
        ("full", "out.gguf", {"quantize": "q4_0"}, 0.005, 1),
        ("lora", "out", {}, 0, 1e-5),
        ("lora", "out.gguf", {}, 0, 1e-5),
        ("lora", "out", {"format": "peft", "dtype": "bfloat16"}, 1e-7, 0.01),
    ],
)
def test_the_loss_of_what_was_written_stands_beside_the_run_s(made, run, name, flags, least, most):
    written, own = losses(made / run, name, **flags)
    assert own == column(made / run, "val_loss")[-1]
    assert least <= abs(written - own) < most


def test_on_a_gpu_too_it_is_the_loss_of_the_file_and_not_of_what_was_meant(made, monkeypatch, device):
    def write_zeros(folder, config, weights, *rest):
        write_model(folder, config, weights.map(lambda _, values: 0 * values), *rest)

    write_model = export.write_model
    monkeypatch.setattr(export, "write_model", write_zeros)
    written, own = losses(made / "lora", "out", device)
    assert own == pytest.approx(column(made / "lora", "val_loss")[-1], abs=1e-4)
    assert written == pytest.approx(math.log(open_model("out").config.vocab_size), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "flags"), [("full", {}), ("lora", {"format": "peft"}), ("base", {"dtype": "float16"})]
)
def test_nothing_is_measured_of_an_exact_copy_or_with_no_split(made, model, flags):
    assert losses(made / model, "out", **flags) == []


def test_an_export_stands_if_its_model_is_too_large_to_measure(made, monkeypatch, caplog):
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert losses(made / "lora", "out.gguf") == []
    assert "out.gguf was written, but its loss was not measured" in caplog.text
    assert {*os.listdir()} == {"out.gguf", "out.Modelfile"}


@pytest.mark.parametrize("flag", ["--device=cpu", "--no-validate"])
def test_the_command_prints_the_path_and_notes_the_losses(made, capsys, flag):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["export", str(made / "full"), "out.gguf", "--quantize=q8_0", flag])
    out, err = capsys.readouterr()
    own = f"as exported, {column(made / 'full', 'val_loss')[-1]:.4f} in the run"
    assert (out, own in err) == ("out.gguf\n", flag == "--device=cpu")
    assert "  ollama create out -f out.Modelfile\n  ollama run out\n" in err


def test_a_modelfile_of_an_earlier_export_stays_and_blocks_no_other(made):
    shown = []
    for edit in ("", "SYSTEM mine\n"):
        gd.export(made / "full", "out.gguf").unlink()
        text = Path("out.Modelfile").read_text() + edit
        Path("out.Modelfile").write_text(text)
    gd.export(made / "full", "out.gguf", ollama=shown.extend)
    assert shown[0] == "ollama create out -f out.2.Modelfile"
    assert Path("out.Modelfile").read_text() == text == Path("out.2.Modelfile").read_text() + edit


@pytest.mark.parametrize(
    ("name", "turn", "cause"),
    [
        ("a.gguf", "{{ loop.index }}{{ m.content }}", "does not write each turn in the same way"),
        ("a.gguf", "{{ m.content | upper }}", "does not write each message as it is"),
        ("a.gguf", "{{ raise_exception('no') }}", "failed: no"),
        pytest.param(
            "a\nSYSTEM b.gguf",
            "{{ m.content }}",
            "cannot read such a name",
            marks=pytest.mark.posix("they put a line break in a file's name"),
        ),
    ],
)
def test_there_is_no_modelfile_that_would_give_other_prompts(name, turn, cause, caplog):
    tokenizer = as_ours(LIBRARIES["gpt2"](), template=f"{{% for m in messages %}}{turn}{{% endfor %}}")
    gd.export(write_random(Path("base"), tokenizer), name, ollama=pytest.fail)
    assert {*os.listdir()} == {"base", name}
    assert cause in caplog.text.partition("gets no Modelfile")[2]


@pytest.mark.parametrize("start", [{"tokenizer": "bytes"}, {"tokenizer": "bpe"}, {"lora": 2}])
def test_load_and_save_keep_the_tokenizer_when_the_run_is_gone(made, start):
    data = write(Path("chats.jsonl"), jsonl([chat("Who?", "Ann.")] * 9))
    if "lora" in start:  # whose base has no template, which the run gives it
        shutil.copytree(made / "base", "base", ignore=shutil.ignore_patterns("*.jinja"))
    common = {"steps": 1, "context": 64, "val_fraction": 0, "device": "cpu"}
    run = gd.train(data, out="run", model="base" if "lora" in start else "bridge", **common, **start)
    direct, model = contents(gd.export(run, "direct")), gd.load(run, device="cpu")
    shutil.rmtree("run")
    model.save("saved")
    gd.load("saved", device="cpu").save("saved")
    kept = contents(gd.export("saved", "out"))
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json", "model.safetensors"):
        assert kept[name] == direct[name]
    assert gd.train(data, out="again", model="saved", tokenizer="saved", **common)


def test_a_damaged_tokenizer_is_named_and_does_not_keep_the_weights_from_loading(made, caplog):
    gd.load(made / "full", device="cpu").save("saved")
    with safe_open(file := "saved/model.safetensors", "numpy") as opened:
        metadata = opened.metadata()
    tensors = {name: values.copy() for name, values in load_file(file).items()}
    save_file(tensors, file, metadata | {"tokenizer": metadata["tokenizer"][:-40]})
    with pytest.raises(gd.InputError, match="its tokenizer cannot be read"):
        gd.export("saved", "out")
    assert gd.load("saved", device="cpu").parameters()
    assert "will be saved with no tokenizer" in caplog.text
