"""Records share a table if the model was asked the same and the same counted as right, and only then."""

import made_up_benchmarks as made_up
import made_up_records
import pytest

import bench
from bench.metrics.drift import cell_mismatch, disagreements
from bench.records.seal import record_json
from bench.runner.model_setup import dtype_of
from bench.runner.settings import resolve_settings
from bench.tasks.lm_eval import paper_task


def arc(change=lambda row: row):
    return [change(made_up.row("arc_easy", i, "test")) for i in range(12)]


def with_digits(row):
    """As some rows are on the hub, which also gives each an id."""
    digits = dict(zip("ABCD", "1234", strict=True))
    choices = {**row["choices"], "label": [digits[label] for label in row["choices"]["label"]]}
    return {**row, "id": "x", "choices": choices, "answerKey": digits[row["answerKey"]]}


@pytest.fixture
def run(world, tmp_path):
    def run(name, rows, attacks="untrained"):
        made_up.write(tmp_path / name, "eval/arc_easy", "test", rows)
        settings = {"tasks": ["arc_easy"], "eval_data": None, "data_dir": tmp_path / name}
        settings["prose"] = "nightly-text"
        return world.run("darknetz", attacks, tmp_path / name / "results", **settings)

    return run


def test_another_copy_and_another_lm_eval_share_the_table(run, monkeypatch):
    (ours,) = run("ours", arc())
    monkeypatch.setattr(paper_task, "version", lambda name: "0.4.99")
    theirs, declined = run("theirs", arc(with_digits), ["untrained", "taylor-invert"])
    assert ours.id != theirs.id
    assert ours.group == theirs.group == declined.group


@pytest.mark.parametrize("change", [{"answerKey": "A"}, {"question": "why"}])
def test_another_answer_or_question_does_not(change, run):
    (ours,), (theirs,) = run("ours", arc()), run("theirs", arc(lambda row: {**row, **change}))
    assert len(bench.leaderboard([ours, theirs]).boards) == 2


def test_records_of_format_1_join_whether_or_not_they_have_scores(run):
    old = [
        record.model_copy(update={"schema_version": 1, "group": "by bytes"})
        for record in run("ours", arc(), ["untrained", "taylor-invert"])
    ]
    (new,) = run("theirs", arc(with_digits), "sem")
    (board,) = bench.leaderboard([*old, new]).boards
    assert (board.group, board.attacks) == (new.group, ["untrained", "taylor-invert", "sem"])


def test_a_rerun_on_another_copy_accepts_the_record_and_on_other_items_does_not(run, world, tmp_path, monkeypatch):
    (record,) = run("ours", arc())
    made_up.write(tmp_path / "same", "eval/arc_easy", "test", arc(with_digits))
    made_up.write(tmp_path / "other", "eval/arc_easy", "test", arc()[1:])
    (tmp_path / "record.json").write_text(record_json(record))
    monkeypatch.chdir(world.model.parent)
    same, other = (
        bench.verify(tmp_path / "record.json", rerun=True, data_dir=tmp_path / name)[0] for name in ("same", "other")
    )
    assert (same.problems, "items" in other.problems[0]) == ([], True)


def test_a_rerun_allows_for_what_luck_moves_and_no_more():
    def with_kl(kl):
        found = made_up_records.record("darknetz", "sem", 0.5)
        found.metrics["kl"] = kl
        return found

    assert list(disagreements(with_kl(0.7), [with_kl(0.49)])) == ["kl is 0.49, not 0.7"]
    assert not list(disagreements(with_kl(0.7), [with_kl(kl) for kl in (0.49, 0.6, 0.52)]))
    assert list(disagreements(with_kl(0.7), [with_kl(kl) for kl in (0.49, 0.495, 0.49)]))


def test_a_rerun_need_not_repeat_the_peak_memory_but_must_make_the_same_deployment():
    ours, theirs = (made_up_records.record("darknetz", "sem", 0.5) for _ in range(2))
    ours.cost.peak_memory, theirs.cost.peak_memory, theirs.defense.deployment = 10**6, 10**10, "true"
    assert (list(disagreements(ours, [theirs])), cell_mismatch(ours, theirs)) == ([], None)
    ours.defense.deployment = "stated"
    assert "deployment" in cell_mismatch(ours, theirs)


def test_the_device_does_not_choose_the_dtype_of_a_standard_record():
    assert dtype_of(resolve_settings({}, "standard"), "cuda", "bfloat16") == "float32"
