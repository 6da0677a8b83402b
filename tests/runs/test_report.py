import itertools

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gpudrop as gd
from gpudrop.checkpoints.journal import read_journal
from gpudrop.runs.analysis.picture import draw, rendered
from tests.runs.tools import After, column, crash, edit_journal, journal


def drawn(*runs):
    return draw([(run, read_journal(run.folder / "metrics.jsonl")) for run in runs])


def test_the_picture_overlays_each_figure_of_each_run_and_marks_resumes(grouped):
    runs = gd.resume(grouped(stop_after=2, eval_every=3)), grouped(seed=1, eval_every=3)
    panels = {axes.get_label(): axes for axes in drawn(*runs).axes}
    assert list(panels) == ["loss", "val_loss", "grad_norm", "lr", "speed"]
    for name, axes in panels.items():
        assert [line.get_xdata()[0] for line in axes.lines if line.get_gid() == "resume"] == [2]
        curves = [line.get_xydata().tolist() for line in axes.lines if line.get_gid() == name]
        for run, curve in zip(runs, curves, strict=True):
            lines = journal(run)
            for before, line in itertools.pairwise(lines):
                line["speed"] = (line["tokens"] - before["tokens"]) / line["seconds"]
            assert curve == [[line["step"], line[name]] for line in lines if line.get(name) is not None]


@pytest.mark.filterwarnings("error")
def test_a_name_is_drawn_as_text_and_a_figure_may_be_missing(grouped, tmp_path):
    figure = drawn(grouped(out=tmp_path / "_$^{$ é\x7f", steps=1, eval_every=0))
    assert rendered(figure, "png").startswith(b"\x89PNG")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_$^{$ é\\x7f"]


@pytest.mark.filterwarnings("error")  # as Matplotlib warns of each character that it cannot draw
def test_a_name_that_the_font_cannot_draw_gives_way_to_a_number(grouped, tmp_path, caplog):
    figure = drawn(*(grouped(out=tmp_path / name, steps=1) for name in ("Книга-é", "猫")))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Книга-é", "run 2"]
    assert "font cannot draw 猫, so that is called run 2" in caplog.text
    assert rendered(figure, "png").startswith(b"\x89PNG")


def test_a_logarithmic_axis_has_at_least_three_labels(grouped):
    run = grouped(steps=2)
    for low, high in ((1.3, 45), (0.0013, 0.7), (1.3, 2000), (2, 1e30)):
        edit_journal(run, 1, loss=high)
        edit_journal(run, 2, loss=low)
        axes = drawn(run).axes[0]
        labels = [one.get_text() for one in axes.get_yticklabels() if low <= one.get_position()[1] <= high]
        assert axes.get_yscale() == "log"
        assert 3 <= len(set(labels) - {""}) <= 10


def test_a_report_is_never_written_over_a_file_that_is_not_a_picture(grouped, book):
    with pytest.raises(gd.InputError, match=r"must end in \.png, \.svg, \.pdf"):
        gd.report(grouped(), out=book)


def test_tensorboard_shows_each_update_once_after_a_crash_and_a_resume(grouped, tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        grouped(out=folder, save_every=2, eval_every=4, callbacks=[gd.TensorBoard(), After(3, crash)])
    gd.resume(folder, callbacks=[gd.TensorBoard()])
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    for name in ("loss", "grad_norm", "lr"):
        assert [event.step for event in events.Scalars(name)] == column(folder, "step")
        assert [event.value for event in events.Scalars(name)] == pytest.approx(column(folder, name))
    assert [event.step for event in events.Scalars("val_loss")] == [4, 6]
    assert all(event.value > 0 for event in events.Scalars("tokens_per_second"))
