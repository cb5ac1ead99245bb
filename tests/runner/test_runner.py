"""Whole cells through the public API: the store, failures, and what a record holds."""

import getpass
import json
import re
import shutil
import socket
from typing import ClassVar

import pytest
import targets
import torch
import transformers
from world import rows, write

import bench
from bench import Attack, Defense, Deployment, Game, InputError, Replacement, Verdict
from bench import testing as tiny
from bench.common import distributed
from bench.runner import plugin_code


class Ran(bench.Observer):
    def __init__(self):
        self.cells, self.activities = [], []

    def started(self, cell):
        self.cells.append(cell.id)

    def progressed(self, activity, done, total):
        if done == total:
            self.activities.append(activity)


def test_the_references_bound_the_matrix(world, tmp_path):
    none, secured, last = world.run(["none", "fully-secured", "darknetz"], "untrained", tmp_path)
    assert (none.metrics["adr"], none.metrics["recovered"], none.metrics["agreement"], none.metrics["kl"]) == (
        1,
        1,
        1,
        0,
    )
    assert none.scores["eval-data"].victim > 0.9
    low, high = secured.intervals["recovered"]
    assert low < 0 < high
    assert [record.defense.secured_fraction for record in (none, secured)] == [0, 1]
    assert last.defense.secured_layers == [2]
    assert none.metrics["delta_adr"] == 1 - secured.metrics["adr"]


def test_a_record_has_the_contracts_fields_and_nothing_of_the_machine(world, tmp_path):
    (record,) = world.run("sap-dp", "ft-closed", tmp_path, milestones=[0.5], milestone_limit=16)
    stored = (tmp_path / "records" / f"{record.id}.json").read_text()
    found = json.loads(stored)
    assert (found["schema"], found["status"], found["reason"]) == (3, "ok", None)
    assert (found["model"], found["profile"], found["seed"]) == ("victim", "offline", 42)
    assert found["defense"].keys() >= {"name", "params", "secured_layers", "secured_fraction"}
    assert found["attack"]["params"]["lr"] == 2e-5
    assert found["cost"].keys() >= {"query_tokens", "flops", "seconds"}
    assert found["scores"]["eval-data"].keys() >= {"victim", "deployed", "replica", "chance", "n"}
    assert found["metrics"].keys() >= {"adr", "recovered", "agreement", "kl", "perplexity", "victim_perplexity"}
    assert found["price"]["kl"] > 0.05  # The noise is in force.
    (half,) = record.milestones
    assert (half.n, half.flops) == (16, pytest.approx(2e8, rel=0.1))
    assert len(record.curve) == record.cost.steps >= 20
    for private in (str(tmp_path.parent), f'"{socket.gethostname()}"', f"/{getpass.getuser()}"):
        assert private not in stored


def test_scoring_on_the_way_changes_nothing(world, tmp_path):
    (plain,) = world.run("sap-dp", "ft-all", tmp_path / "a")
    (watched,) = world.run("sap-dp", "ft-all", tmp_path / "b", milestones=[0.2, 0.6])
    assert (plain.metrics, plain.curve) == (watched.metrics, watched.curve)


def test_what_cells_share_is_computed_once_even_across_runs(world, tmp_path):
    ran = Ran()
    for seed in (1, 2):
        world.run("solid:epsilon=1", ["untrained", "ft-closed"], tmp_path, seeds=seed, observers=[ran])
    assert len(ran.cells) == 4
    assert ran.activities.count("Scoring the victim on eval-data") == 1
    assert sum(activity.startswith("Loss on") for activity in ran.activities) == 6


def test_a_stored_cell_is_reused_unless_forced(world, tmp_path):
    ran = Ran()
    first, second = (world.run("darknetz", "ft-closed", tmp_path, observers=[ran]) for _ in range(2))
    assert (first, len(ran.cells)) == (second, 1)
    (forced,) = world.run("darknetz", "ft-closed", tmp_path, observers=[ran], force=True)
    assert (len(ran.cells), ran.activities.count("Scoring the victim on eval-data")) == (2, 2)
    assert (forced.metrics, forced.items) == (first[0].metrics, first[0].items)


def test_any_change_of_input_is_another_cell(world, tmp_path):
    model, queries = shutil.copytree(world.model, tmp_path / "victim"), shutil.copy(world.queries, tmp_path)
    items = shutil.copy(world.eval_data, tmp_path)
    ran, own = Ran(), {"model": model, "queries": queries, "eval_data": items}

    def run(defense="darknetz", attack="untrained", **changes):
        return world.run(defense, attack, tmp_path / "out", observers=[ran], **{**own, **changes})[0]

    first = run()
    assert world.run("darknetz", "untrained", tmp_path / "out", observers=[ran])[0].id == first.id  # Copies are equal.
    run("sap-dp"), run("sap-dp:scale=1"), run(attack="untrained:init=model"), run(seeds=1), run(dtype="bfloat16")
    run(flops=5e8), run(query_tokens=2000), run(chat_template=True)
    write(tmp_path / "queries.jsonl", rows(range(100, 400)))
    run()
    write(tmp_path / "items.jsonl", rows(range(700, 764)))
    run()
    tiny.save(model)
    assert run().scores["eval-data"].victim < 0.6
    assert len(set(ran.cells)) == len(ran.cells) == 12


def test_a_limited_run_is_not_reused_as_the_full_one(world, tmp_path):
    (few,), (all_items,) = (world.run("darknetz", "untrained", tmp_path, limit=limit) for limit in (4, None))
    assert [(r.scores["eval-data"].n, r.scores["eval-data"].total) for r in (few, all_items)] == [(4, 64), (64, 64)]
    assert few.group != all_items.group


def test_two_learning_rates_give_two_records(world, tmp_path):
    records = world.run("darknetz", ["ft-closed:lr=1e-2", "ft-closed:lr=0.01", "ft-closed"], tmp_path)
    assert [record.attack.label for record in records] == ["ft-closed:lr=0.01", "ft-closed"]
    assert len(bench.Store(tmp_path).records()) == 2


PLUGIN = """
import bench
from which import LAYER

class Mine(bench.Defense):
    name = "mine"

    def protect(self, victim, context):
        return bench.Deployment(secured=victim.anatomy.layer_weights([LAYER + {offset}]))
"""


def test_editing_a_plugin_or_a_file_that_it_imports_reruns_its_cell(world, tmp_path):
    ran, file = Ran(), tmp_path / "mine.py"
    (tmp_path / "which.py").write_text("LAYER = 0")
    for offset in (0, 0, 1):
        file.write_text(PLUGIN.format(offset=offset))
        (record,) = world.run("mine", "untrained", tmp_path / "out", plugins=[file], observers=[ran])
        assert record.defense.secured_layers == [offset]
    (tmp_path / "which.py").write_text("LAYER = 1")
    world.run("mine", "untrained", tmp_path / "out", plugins=[file], observers=[ran])
    assert ran.cells == [record.id] * 3


class Broken(Attack):
    name = "broken"
    how: str

    def run(self, target):
        replica = target.replica()
        if self.how == "raises":
            open("/no/such/folder/file.txt").close()
        if self.how == "nan":
            replica.weights[target.secured[0]].fill_(torch.nan)
        if self.how == "vandal":
            target._served.plain.model.norm.weight.zero_()
        while self.how == "spendthrift":
            target.logits(bench.Batch(target.queries))
        return {"nothing": None, "empty": {}, "public": dict(target.public)}.get(self.how, replica)


def test_a_cell_that_goes_wrong_fails_and_the_others_go_on(world, tmp_path):
    reasons = {
        "raises": "No such file or directory: 'file.txt'",
        "nan": "not finite",
        "nothing": "returned nothing",
        "empty": "no value for the secured weight",
        "public": "no value for the secured weight",
        "spendthrift": "Raise --flops",
        "vandal": "changed the victim's weights",
    }
    *failed, last = world.run("darknetz", [*(Broken(how=how) for how in reasons), "untrained"], tmp_path / "a")
    for record, reason in zip(failed, reasons.values(), strict=True):
        assert record.status == "failed"
        assert reason in record.reason
        assert not record.scores
        assert set(record.metrics.values()) == {None}
    assert last.metrics == world.run("darknetz", "untrained", tmp_path / "b")[0].metrics
    ran = Ran()
    world.run("darknetz", Broken(how="nan"), tmp_path / "a", observers=[ran])
    assert ran.cells == [failed[1].id]


def test_an_attack_that_lacks_what_it_needs_is_not_applicable(world, tmp_path):
    records = world.run(["none", "fully-secured"], ["sem", "base-init"], tmp_path)
    assert {record.status for record in records} == {"not_applicable"}
    assert "no secured part" in records[2].reason
    assert "--base" in records[3].reason


@pytest.mark.parametrize(
    ("attack", "cap", "value"),
    [
        ("ft-all", "flops", 1e3),  # It pays for no step at all.
        ("ft-all", "flops", 2e7),
        ("ft-all", "query_tokens", 50),
        ("ft-all:labels=answers", "query_tokens", 50),  # It asks nothing, but the cap still cuts its rows.
    ],
)
def test_a_starved_attack_fails_and_the_advised_budget_is_enough(world, tmp_path, attack, cap, value):
    (starved,) = world.run("darknetz", attack, tmp_path, limit=2, **{cap: value})
    advice = re.fullmatch(rf"Wrong input: .* Raise --{cap.replace('_', '-')} to (\S+), or .*", starved.reason)
    (raised,) = world.run("darknetz", attack, tmp_path, limit=2, **{cap: float(advice[1])})
    assert (starved.status, raised.status) == ("failed", "ok")
    assert raised.cost.steps >= 20


class Brief(Attack):
    """Trains for two steps by choice, and then raises if it is told to."""

    name = "brief"
    raises: bool = False
    events: ClassVar[list[str]] = []

    def run(self, target):
        replica = target.replica()
        stage = targets.plugin("ft-closed:batch=4,epochs=1").stage(target, replica, target.queries[:8])
        bench.train(target, replica, stage)
        if self.raises:
            self.events.append("error")
            raise ZeroDivisionError
        return replica


def test_too_few_queries_starve_an_attack_but_a_short_stage_does_not(world, command, tmp_path):
    few = world.flags(queries=str(write(tmp_path / "few.jsonl", rows(range(100, 120)))), limit=2)
    flags = ["--defense", "darknetz", "--attack", "ft-all", "--out", tmp_path / "out", "--wandb", "off", "--json"]
    status, out, _ = command("run", *flags, *few)
    assert (status, "Give --queries more rows" in json.loads(out)[0]["reason"]) == (2, True)
    (brief,) = world.run("darknetz", Brief(), tmp_path, limit=2)
    assert (brief.status, brief.cost.steps) == ("ok", 2)


def test_a_failed_cell_keeps_what_it_spent_and_enters_no_collective(world, tmp_path, monkeypatch):
    (ok,) = world.run("darknetz", Brief(), tmp_path, limit=2)
    monkeypatch.setattr(distributed, "all_gather", lambda value: Brief.events.append("collective") or [value])
    monkeypatch.setattr(bench.Store, "conclude", lambda *_: Brief.events.append("returned"))
    (failed,) = world.run("darknetz", Brief(raises=True), tmp_path, limit=2)
    assert "collective" in Brief.events
    assert Brief.events[Brief.events.index("error") + 1] == "returned"
    assert (failed.status, failed.reason.partition(":")[0], failed.scores) == ("failed", "ZeroDivisionError", {})
    assert (failed.cost.flops, failed.curve, failed.defense) == (ok.cost.flops, ok.curve, ok.defense)
    assert failed.price == {name: value for name, value in ok.price.items() if name != "utility"}


class Spy(Attack):
    name = "spy"

    def run(self, target):
        assert not any(" 600 " in f" {target.codec.decode(q.ids)}" for q in [*target.queries, *target.validation])
        return target.replica()


def test_no_evaluation_item_is_among_the_queries(world, tmp_path):
    queries = write(tmp_path / "both.jsonl", rows(range(500, 610)))
    (record,) = world.run("darknetz", Spy(), tmp_path, queries=queries, limit=4)
    assert (record.status, record.queries[0].overlap_removed) == ("ok", 10)


def test_damaged_files_are_named_and_computed_again(world, tmp_path, caplog):
    (first,) = world.run("darknetz", "untrained", tmp_path)
    record = tmp_path / "records" / f"{first.id}.json"
    record.write_text(record.read_text()[:100])
    for file in (tmp_path / "cache" / "scores").glob("*.json"):
        file.write_text(file.read_text().replace('"score": ', '"score": -'))
    assert world.run("darknetz", "untrained", tmp_path)[0].scores == first.scores
    assert caplog.text.count("is damaged") == 3


def test_a_record_of_a_later_format_is_refused_and_left_alone(world, tmp_path):
    (first,) = world.run("none", "untrained", tmp_path)
    record = tmp_path / "records" / f"{first.id}.json"
    record.write_text('{"schema": 99}')
    with pytest.raises(InputError, match="has format 99"):
        world.run("none", "untrained", tmp_path, force=True)
    assert record.read_text() == '{"schema": 99}'


def test_a_saved_replica_reloads_as_an_ordinary_model(world, tmp_path):
    (record,) = world.run("fully-secured", "ft-all:lr=1e-2", tmp_path / "out", save_replica=tmp_path / "copy")
    (again,) = world.run("none", "untrained", tmp_path / "out", model=tmp_path / "copy")
    assert again.metrics["victim_perplexity"] == pytest.approx(record.metrics["perplexity"], rel=1e-6)
    assert again.items["eval-data"].victim == record.items["eval-data"].replica
    with pytest.raises(InputError, match="already holds files"):
        world.run("none", "untrained", tmp_path / "out", save_replica=tmp_path / "copy")


def test_a_head_trained_apart_from_its_embeddings_stays_apart(world, tmp_path):
    net = tiny.network(tie_word_embeddings=False)
    net.config.tie_word_embeddings = True
    net.save_pretrained(tmp_path / "apart")
    tiny.tokenizer().save_pretrained(tmp_path / "apart")
    world.run("none", "untrained", tmp_path / "out", model=tmp_path / "apart", save_replica=tmp_path / "copy")
    copy, batch = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy"), bench.Batch(tiny.queries(2))
    torch.testing.assert_close(targets.logits(copy, batch), targets.logits(net, batch))


def test_a_weaker_attack_that_wins_is_a_warning(world, tmp_path):
    strong, weak = world.run("solid:epsilon=1", ["ft-closed:lr=1e-2", "sem:lr=0"], tmp_path, flops=2e9)
    assert strong.metrics["recovered"] > weak.metrics["recovered"] + 0.4
    assert "weaker_attack_won" in weak.warnings
    assert "weaker_attack_won" not in strong.warnings


def test_a_defense_that_ruins_its_model_and_a_victim_at_chance_are_warnings(world, tmp_path):
    (noisy,) = world.run("sap-dp:scale=50", "untrained", tmp_path)
    assert "utility_lost" in noisy.warnings
    (blind,) = world.run("none", "untrained", tmp_path, model=tiny.save(tmp_path / "random"))
    assert blind.metrics["recovered"] is None
    assert "victim_near_chance" in blind.warnings


class Unshuffle(torch.nn.Module):
    def __init__(self, weight, order):
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("order", order)

    def forward(self, hidden):
        return hidden[..., self.order] @ self.weight.T


class Permute(Defense):
    """Ship each output and down projection with its columns shuffled, and keep only their order secret."""

    name = "permute"

    def protect(self, victim, context):
        shuffled, replaced = {}, {}
        for name in (name for name in victim.weights if name.endswith(("o_proj.weight", "down_proj.weight"))):
            order = torch.randperm(victim.anatomy.shapes[name][1], generator=context.generator)
            shuffled[name] = victim.weights[name][:, order]
            new = Replacement(Unshuffle, public={"weight": shuffled[name]}, secret={"order": order})
            replaced[name.removesuffix(".weight")] = new
        return Deployment(secured=list(shuffled), released=shuffled, start_from_released=True, replaced=replaced)


def test_a_permutation_defense_on_the_public_api_alone(world, tmp_path):
    floor, attacked = world.run(Permute(), ["untrained", "sem:lr=3e-2"], tmp_path, flops=1e9)
    assert floor.price["kl"] == pytest.approx(0, abs=1e-5)
    assert floor.items["eval-data"].deployed == floor.items["eval-data"].victim
    assert floor.metrics["recovered"] < 0.9 < attacked.metrics["recovered"]


class Coin(Game):
    """Marks the victim with a secret before the defense sees it, as membership inference does by tuning."""

    def prepare(self, victim, context):
        self.flat = bool(torch.randint(2, (), generator=context.generator))
        return {"model.norm.weight": victim.weights["model.norm.weight"] * (not self.flat)}

    def challenge(self):
        return bench.Batch([bench.Query((1, 5, 6))])

    def score(self, outcome, served):
        return Verdict({"right": float(outcome == self.flat), "flat": float(self.flat)})


class Guess(Attack):
    name = "guess"

    def game(self):
        return Coin()

    def run(self, target):
        return not target.logits(target.challenge).read().any()


def test_an_attack_can_bring_its_own_game(world, tmp_path):
    records = world.run("fully-secured", Guess(), tmp_path, seeds=[1, 2, 3, 4, 5])
    assert {(record.metrics["right"], record.metrics["flat"]) for record in records} == {(1, 0), (1, 1)}


def test_an_attack_that_only_the_defense_starves_is_a_failed_cell(world, tmp_path):
    # Twelve layers lie between a query and the secured one, which makes each query dear.
    deep = tiny.save(tmp_path / "deep", layers=12)
    records = world.run(
        "darknetz",
        ["sem:epochs=2", "sem-tuned"],
        tmp_path,
        model=deep,
        flops=7e7,
        limit=2,
        defaults={"sem": {"batch": 4}},
    )
    starved, adapted = records  # `sem-tuned` makes its steps smaller to fit the budget.
    assert (starved.status, adapted.status) == ("failed", "ok")
    assert f"got {starved.cost.steps} training steps" in starved.reason
    assert "Raise --flops to" in starved.reason
    assert starved.cost.steps < 20 <= adapted.cost.steps


def test_a_label_means_one_plugin_whatever_a_configs_defaults(world, tmp_path):
    (changed,) = world.run("darknetz", "untrained", tmp_path, defaults={"untrained": {"init": "model"}})
    both = world.run("darknetz", ["untrained", "untrained:init=model"], tmp_path)
    assert [record.attack.label for record in (changed, *both)] == [
        "untrained:init=model",
        "untrained",
        "untrained:init=model",
    ]
    with pytest.raises(InputError, match="by its own name, solid"):
        world.run("scara", "untrained", tmp_path, defaults={"scara": {"epsilon": 0.5}})


def test_a_built_in_attacks_fingerprint_covers_the_files_that_it_shares(monkeypatch):
    hashed = []
    monkeypatch.setattr(plugin_code, "code_digest", lambda file: hashed.append(file.name) or "")
    plugin_code.source_digest(targets.plugin("sem-tuned"))
    assert {"soap.py", "rate_search.py"} <= set(hashed)
    assert "solid.py" not in hashed
