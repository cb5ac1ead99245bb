"""The track `base`, on a tiny model that was tuned to the world's task from the random one."""

import json
import shutil

import pytest
import torch
import transformers
from world import VALUES, rows, write

import bench
from bench import testing as tiny
from bench.metrics.audit import audit
from bench.records.tracks import BASE
from bench.runner.fit import memory

SMALL = {"prose": "nightly-text"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "base")


@pytest.fixture(scope="module")
def results(world, base, tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    records = world.run(["none", "darknetz", "fully-secured"], "auto", out, base=base, flops=1e9, **SMALL)
    return out, {(record.defense.name, record.attack.name): record for record in records}


def accuracy(folder):
    """By stock transformers. Each label is a space and one letter."""
    net, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    items, letters = rows(range(600, 664)), tokenizer.convert_tokens_to_ids(list(VALUES))
    logits = net(torch.tensor([tokenizer.encode(item["prompt"] + " ") for item in items])).logits[:, -1, letters]
    return sum(VALUES[best] == item["answer"] for best, item in zip(logits.argmax(-1), items, strict=True)) / 64


def test_the_bare_base_scores_at_most_0_and_the_victim_1_by_accuracy_among_the_labels(results, world, base):
    bare, whole = (results[1][defense, "base-fill"] for defense in ("fully-secured", "none"))
    score = bare.scores["eval-data"]
    start = max(score.base, score.chance)
    assert bare.metrics["tuning_recovered"] == pytest.approx((score.base - start) / (score.victim - start))
    assert whole.metrics["tuning_recovered"] == 1
    assert (score.metric, score.chance, bare.tuning.rows) == ("acc", 1 / 8, ["eval-data"])
    assert (score.victim, score.base) == pytest.approx((accuracy(world.model), accuracy(base)))
    assert bare.cost.query_tokens == bare.cost.flops == 0
    assert not [problem for record in results[1].values() for problem in audit(record)]


def test_auto_stops_at_the_first_attack_that_recovers_nine_tenths(results):
    for defense in ("none", "darknetz", "fully-secured"):
        shares = [r.metrics.get("tuning_recovered") or 0 for (name, _), r in results[1].items() if name == defense]
        assert max(shares[:-1], default=0) < 0.9
        assert shares[-1] >= 0.9 or len(shares) == len(BASE.attacks)
    assert [attack for defense, attack in results[1] if defense == "none"] == ["base-fill"]
    assert [attack for defense, attack in results[1] if defense == "fully-secured"] == BASE.attacks


def test_a_stored_fall_spares_the_later_attacks_but_not_one_that_is_named(results, world, base, tmp_path):
    out = shutil.copytree(results[0], tmp_path / "out")
    settings = world.settings(base=base, flops=1e9, **SMALL)
    assert [found.state for found in bench.forecast("none", "auto", out=out, **settings)] == ["stored"]
    records = bench.run("none", ["auto", "base-init"], out=out, **settings)
    assert [record.attack.name for record in records] == ["base-fill", "base-init"]
    with pytest.raises(bench.InputError, match="takes no parameters"):
        bench.run("none", "auto:lr=1", out=out, **settings)


def test_auto_refuses_a_starved_attack_only_when_its_turn_comes(world, tmp_path):
    fallen, *rest = world.run(["none", "fully-secured"], "auto", tmp_path, flops=1e6)
    assert (fallen.attack.name, fallen.status) == ("untrained", "ok")
    assert "Raise --flops" in next(record.reason for record in rest if record.attack.name == "ft-tuned")


def test_the_terminal_gives_the_verdict_of_the_whole_results_folder(results, world, base, command):
    flags = world.flags(base=str(base), flops=1e9, **SMALL)
    status, out, _ = command("run", "--defense", "darknetz", "--attack", "untrained", "--out", results[0], *flags)
    assert (status, "Broken: darknetz" in out, "The tuned skill" in out) == (0, True, True)


def test_a_cells_id_and_table_cover_its_base(world, base, tmp_path):
    bases = [None, base, tiny.save(tmp_path / "base", seed=1)]
    records = [world.run("darknetz", "untrained", tmp_path / "out", base=one, limit=8)[0] for one in bases]
    assert len({record.id for record in records}) == len({record.group for record in records}) == 3
    assert sorted(board.track for board in bench.leaderboard(tmp_path / "out").boards) == ["base", "base", "private"]


@pytest.mark.parametrize("basis", ["eval-data", "chats", "fidelity"])
def test_with_no_lead_on_any_task_the_figure_is_the_kl_on_answers(basis, world, tmp_path):
    victim, tokenizer = tiny.save(tmp_path / "victim"), tiny.tokenizer()
    near = tiny.network()
    for weight in near.model.layers.parameters():
        weight.add_(torch.randn(weight.shape, generator=torch.manual_seed(0)), alpha=0.01)
    near.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    if basis == "fidelity":
        (victim / "chat_template.jinja").unlink()
    items = write(tmp_path / "items.jsonl", rows(range(600, 616)))
    scored = {"eval_data": items} if basis == "eval-data" else {"eval_data": None, "tasks": "nightly_next_word"}
    options = {"model": victim, "base": tmp_path / "base", "limit": 16, **scored, **SMALL}
    bare, filled = world.run(["fully-secured", "darknetz"], "base-fill", tmp_path / "out", **options)
    assert (filled.tuning.basis, bare.metrics["tuning_recovered"], audit(filled)) == (basis, 0, [])
    low, high = filled.intervals["tuning_recovered"]
    assert 0 < low < filled.metrics["tuning_recovered"] < high < 1
    if basis == "eval-data":
        ids = torch.tensor([[*tokenizer.encode("{prompt} {answer}".format(**row)), 2] for row in rows(range(600, 616))])
        theirs, ours = (net(ids).logits[:, -4:-1].log_softmax(-1) for net in (tiny.network(), near))
        wanted = (theirs.exp() * (theirs - ours)).sum((1, 2))
        assert sorted(filled.tuning.base_kl) == pytest.approx(sorted(wanted.tolist()), rel=1e-2)


def test_a_forged_tuning_figure_is_found(results):
    record = results[1]["darknetz", "base-fill"].model_copy(deep=True)
    record.metrics["tuning_recovered"] -= 0.25
    assert "metrics.tuning_recovered" in " ".join(audit(record))
    record.tuning.rows = ["absent"]
    assert "incomplete" in " ".join(audit(record))


def test_a_defense_reads_the_base_where_there_is_one(world, base, tmp_path):
    class Changed(bench.Defense):
        name = "most-changed"

        def protect(self, victim, context):
            if victim.base is None:
                raise bench.NotApplicable("it needs a base")
            name = victim.anatomy.head_weights[0]
            return bench.Deployment(secured=[name], notes={"base": victim.base[name].tolist()})

    absent, known = (world.run(Changed(), "untrained", tmp_path, base=one, limit=8)[0] for one in (None, base))
    assert (absent.status, known.defense.notes["base"]) == ("not_applicable", tiny.network().model.norm.weight.tolist())
    assert not [finding.problems for finding in bench.check(Changed()) if finding.problems]


def test_an_attack_is_submitted_against_a_defense_of_its_own(world, base, command, tmp_path):
    flags = world.flags(base=str(base), limit=8, **SMALL)
    status, out, _ = command(
        "submit", "--attack", "base-fill", "--against", "layers:layers=1", "--wandb", "off", *flags
    )
    (entry,) = tmp_path.glob("leaderboards/entries/*.json")
    assert (status, bench.verify(entry)[0].problems) == (0, []), out[-500:]
    assert "layers:layers=1" in [claim["defense"] for claim in json.loads(entry.read_text())["claims"]]


def test_a_defense_that_serves_the_bare_base_has_lost_its_utility(world, base, tmp_path):
    class Untuned(bench.Defense):
        name = "untuned"

        def protect(self, victim, context):
            return bench.Deployment(secured=list(victim.base), rewritten=victim.base)

    (record,) = world.run(Untuned(), "base-fill", tmp_path, base=base, **SMALL)
    assert record.metrics["tuning_recovered"] == record.price["tuning_utility"] <= 0
    assert "% of the tuning" in str(bench.leaderboard(record).boards[0].rows[0].doubts)


def test_auto_leaves_out_what_the_machine_cant_hold(world, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(memory.Machine, "holds", lambda *_: False)
    monkeypatch.setattr(memory, "misfit", lambda plan, *_: None if plan.attack.blind else "is too large")
    assert [record.attack.name for record in world.run("fully-secured", "auto", tmp_path)] == ["untrained"]
    assert "`auto` leaves out ft-all against fully-secured" in caplog.text
