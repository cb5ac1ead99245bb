"""Chains: their spelling, what a later step knows, and that no later step loses what the earlier ones found."""

import json
import pickle

import pytest
import targets
import torch
from chain_steps import FromBase, Learn, Shrink, Spoil
from comparing import same
from places import SUPPORT

import bench
from bench import Chain
from bench import testing as tiny
from bench.runner.chains.needs import check_needs
from bench.runner.plugin_code import source_digest
from bench.runner.specs import create_all, create_one, format_spec, identity, label

PLUGIN = SUPPORT / "chain_steps.py"
LAYER = "layers:layers=1"


@pytest.fixture(scope="module")
def attacks():
    return bench.Registry([PLUGIN]).attacks


@pytest.mark.parametrize(
    ("spec", "note", "lr"),
    [
        ("shrink+learn", "", 0.5),
        (" Shrink + LEARN:lr=1e+3", "", 1000),
        ("shrink:note=1e+3+learn:lr=+2", "1e+3", 2),
        ("shrink:note=data/c++/a+b.txt+learn", "data/c++/a+b.txt", 0.5),
        ("shrink:note=a+b+learn", "a+b", 0.5),
        ('shrink:note="a+learn"+learn', "a+learn", 0.5),
        ('shrink:note="a+"+learn', "a+", 0.5),
        ("shrink:note=old+learn+learn", "old+learn", 0.5),
        ({"shrink+learn": {"shrink": {"note": "a+learn"}, "learn": None}}, "a+learn", 0.5),
        ({"name": "shrink+learn", "learn": {"lr": 3}}, "", 3),
        (Chain(Shrink(note="x"), Learn()), "x", 0.5),
    ],
)
def test_a_chain_is_read_with_each_steps_parameters_and_defaults(spec, note, lr, attacks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old+learn").touch()
    defaults = {"learn": {"lr": 0.5}}
    chain = create_one(attacks, spec, defaults)
    assert (chain.name, chain.steps[0].note, chain.steps[1].lr) == ("shrink+learn", note, lr)
    (tmp_path / "old+learn").unlink()  # A label means the same on any machine.
    for again in (label(chain, defaults), format_spec(chain.name, chain.params), {chain.name: chain.params}):
        assert identity(create_one(attacks, json.loads(json.dumps(again)), defaults)) == identity(chain)


def test_every_step_and_their_order_count_in_what_names_a_chain(attacks, monkeypatch, tmp_path):
    specs = ["learn+spoil", "spoil+learn", "learn+learn", "learn+learn:lr=1", "learn:lr=1+learn", "learn+spoil"]
    chains = create_all(attacks, specs, {})
    assert len({json.dumps(identity(chain)) for chain in chains}) == len(chains) == 5
    chain = Chain(Chain("untrained", Learn()), Spoil())
    assert (chain.name, pickle.loads(pickle.dumps(chain))) == ("untrained+learn+spoil", chain)
    before = identity(chain)
    monkeypatch.setattr(Spoil, "version", 3)
    assert identity(chain) != before
    assert chain.version == 3

    def code(text):
        (tmp_path / "step.py").write_text(PLUGIN.read_text() + text)
        return source_digest(create_one(bench.Registry([tmp_path / "step.py"]).attacks, "untrained+learn", {}))

    assert code("") != code("EDITED = True")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("learn+shrink", "Put it first in the chain, or give its class a method `refine"),
        ("mia+learn", "mia makes no copy of the model"),
        ("shrink+lern", "Did you mean 'learn'"),
        ("learn:lr=1e+3+lern", "Did you mean 'learn'"),
        ("shrink+", "must name one attack"),
        ("auto+learn", "must name one attack"),
        ({"shrink+learn": {"lr": 1}}, "by step"),
    ],
)
def test_a_wrong_chain_is_refused_with_the_fix(spec, message, attacks):
    with pytest.raises(bench.InputError, match=message):
        create_one(attacks, spec, {})


def test_a_subclass_with_its_own_run_does_not_inherit_a_place_as_a_later_step():
    class Other(Learn):
        def run(self, target):
            return target.replica()

    with pytest.raises(bench.InputError, match="refine"):
        Chain(Shrink(), Other())


@pytest.mark.parametrize("how", ["in place", "mapping"])
def test_a_later_step_knows_what_the_first_one_changed(how):
    target, seen = targets.target(LAYER), {}
    secured, public = "model.layers.1.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.weight"

    class First(bench.Attack):
        name = "first"

        def run(self, target):
            replica = target.replica()
            weights = dict(replica.weights)
            for name in (secured, public):
                weights[name].data.copy_(weights[name].flip(0))
            return replica if how == "in place" else weights

    class Look(Learn):
        def refine(self, target, replica):
            seen.update(replica.status)
            return replica

    Chain(First(), Look()).run(target)
    expected = {name: "random" if name in target.secured else "exact" for name in target.anatomy.shapes}
    assert seen == expected | {secured: "estimate", public: "estimate"}


@pytest.mark.parametrize("how", ["returns", "diverges", "overspends"])
def test_a_step_that_spoils_the_copy_is_undone(how):
    net = tiny.network(tie_word_embeddings=True)
    alone = Shrink().run(targets.target(LAYER, net))
    target = targets.target(LAYER, net, flops=1e9)
    replica = Chain(Shrink(), Spoil(how=how)).run(target)
    assert all(torch.equal(replica.weights[name], weight) for name, weight in alone.weights.items())
    assert replica.start is None
    assert {name for name, status in replica.status.items() if status != "exact"} == set(target.secured)
    assert target.meter.query_tokens > 0
    assert target.meter.budget.flops == 1e9


def test_a_chain_applies_if_any_step_does():
    target = targets.target(LAYER)
    check_needs(Chain(FromBase(), Learn()), target)
    with pytest.raises(bench.NotApplicable, match=r"no step of the chain applies .from-base: no public base"):
        check_needs(Chain(FromBase(), FromBase()), target)


def test_records_say_which_steps_really_ran(world, tmp_path):
    short = "learn:leave=1e+7"
    specs = ["shrink", "shrink+from-base+learn+spoil", f"shrink+{short}", "learn+learn", f"from-base+{short}"]
    alone, full, starved, spent, failed = world.run(LAYER, specs, tmp_path, plugins=[PLUGIN], flops=3e8)

    def endings(record):
        return [(step["ending"], step["kept"]) for step in record.attack.notes["steps"]]

    assert endings(full)[:3] == [("ran", True), ("skipped", False), ("ran", True)]
    assert (full.attack.needs, "based" in full.attack.aims) == (["logits"], False)
    assert full.metrics["kl"] < alone.metrics["kl"]
    assert "--plugin" in full.provenance.command

    assert (starved.status, endings(starved)[1][0]) == ("ok", "starved")
    assert (starved.attack.aims, "step_starved" in starved.warnings) == (["shrinkable"], True)
    assert starved.metrics["kl"] <= alone.metrics["kl"]
    assert endings(spent) == [("ran", True), ("starved", False)]
    assert spent.cost.flops <= 3e8

    assert failed.status == "failed"
    assert "training steps" in failed.reason


def test_a_record_says_if_an_attack_that_scales_spent_its_budget_on_training_that_was_undone(world, tmp_path):
    specs = ["climb", "climb:keeps=false", "shrink+climb", "shrink+climb:lr=30"]
    found = world.run(LAYER, specs, tmp_path, plugins=[PLUGIN], flops=2e8)
    assert ["undone" in record.warnings for record in found] == [False, True, False, True]


def test_a_step_that_finds_no_budget_and_just_returns_was_not_tried(world, tmp_path):
    (record,) = world.run(LAYER, "learn:batch=16,leave=1.9e+9+sized", tmp_path, plugins=[PLUGIN], flops=4e10)
    assert [step["ending"] for step in record.attack.notes["steps"]] == ["ran", "starved"]
    assert record.attack.aims == ["learnable"]


def test_a_killed_chain_resumes_to_the_same_record(world, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    class Kill(bench.Observer):
        def stepped(self, point):
            if point.step == unbroken.cost.steps - 10:
                raise Killed

    def run(out, **more):
        return world.run(
            LAYER, "learn:batch=16+learn:batch=16,lr=0.003", tmp_path / out, plugins=[PLUGIN], flops=1.5e9, **more
        )

    for name, value in {"INTERVAL": 0, "CHEAP": 0, "WRITING_SHARE": 1e9}.items():
        monkeypatch.setattr(f"bench.training.checkpoints.{name}", value)
    (unbroken,) = run("unbroken")
    assert [step["ending"] for step in unbroken.attack.notes["steps"]] == ["ran", "ran"]
    with pytest.raises(Killed):
        run("broken", observers=[Kill()])
    assert same(run("broken")[0]) == same(unbroken)


def test_the_commands_know_chains(command):
    status, out, _ = command("list", "shrink+learn", "--plugin", PLUGIN)
    assert (status, "Run shrink, then learn" in out, "learn:lr" in out) == (0, True, True)
    findings = bench.check("shrink:note=x+learn:batch=32", plugins=[PLUGIN])
    assert {finding.plugin for finding in findings} == {"shrink:note=x+learn:batch=32"}
    assert not any(finding.problems for finding in findings)
