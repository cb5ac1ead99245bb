"""`--budget`, and the ladder that `--attack auto` climbs. The cells here are built and not run."""

import shlex
from functools import partial

import pytest

import bench
from bench.records.tracks import Track
from bench.runner.auto import needless_cells
from bench.runner.budgets import ladder
from bench.runner.cells import build_cells
from bench.runner.executors.jobs import Job
from bench.runner.model_setup import ModelSetup, data_folder
from bench.runner.provenance import blank_record
from bench.runner.specs import parse_values

H100 = 0.4 * 989.4e12


@pytest.fixture
def cells(world, tmp_path, monkeypatch):
    """Builds cells, where `auto` is `untrained`, which doesn't scale, and then `sem` and `ft-all`, which do."""
    registry = bench.Registry()
    monkeypatch.setattr(Track, "attacks", ["untrained", "sem", "ft-all"])
    for name in Track.attacks:
        monkeypatch.setattr(registry.attacks.get(name), "scales", name != "untrained")

    def build(attacks, config=None, **changes):
        settings = {key: value for key, value in world.settings().items() if key != "flops"}
        flags = {**settings, "defenses": "darknetz", "attacks": attacks, **changes}
        open_setup = partial(ModelSetup, data=data_folder(None), store=bench.Store(tmp_path))
        return build_cells(config or {}, flags, registry, open_setup)

    return build


def caps(cell):
    return cell.budget.query_tokens, cell.budget.flops


def test_a_named_attack_runs_at_each_budget_and_the_smallest_first(cells):
    tokens, time = cells("sem", budget=["30s", "1M", 1_000_000, "0.5min"])
    assert caps(tokens) == (1_000_000, 10 * 1_000_000 * tokens.setup.shape.parameters)
    assert caps(time) == (None, pytest.approx(30 * H100))
    assert tokens.id != time.id


def test_a_cap_that_is_given_directly_is_the_other_half_of_a_budget(cells):
    assert caps(*cells("sem", budget="2s", query_tokens="5k")) == (5000, pytest.approx(2 * H100))
    assert caps(*cells("sem", budget="5k", flops=1e9)) == (5000, 1e9)
    assert caps(*cells("sem", {"query_tokens": 700, "flops": 1e9}, budget="2s")) == (None, pytest.approx(2 * H100))
    assert caps(*cells("sem", {"budget": "2s"}, query_tokens=700)) == (700, pytest.approx(2 * H100))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"budget": "1s", "flops": 1e9}, "--budget 1s and --flops both set"),
        ({"budget": "1M", "query_tokens": 500}, "--budget 1M and --query-tokens both set"),
        ({"budget": "5m"}, "minutes or millions"),
        ({"budget": 30}, "too few for any attack"),
        *(({"budget": wrong}, "--budget can't be") for wrong in ("0s", "-1h", "soon", "1e999s", True, {"flops": 1})),
    ],
)
def test_a_wrong_budget_is_refused(given, message, cells):
    with pytest.raises(bench.InputError, match=message):
        cells("sem", **given)


def test_the_rungs_grow_fourfold_up_to_the_largest_budget():
    first = bench.Budget(query_tokens=50, flops=10)

    def rungs(*flops):
        return [(rung.query_tokens, rung.flops) for rung in ladder(first, [bench.Budget(flops=f) for f in flops])]

    assert rungs() == [(50, 10)]
    assert rungs(500, 100) == [(50, 10), (None, 40), (None, 160), (None, 500)]
    assert rungs(165) == [(50, 10), (None, 40), (None, 165)]
    assert rungs(5) == [(None, 5)]
    assert ladder(bench.Budget(), [first]) == [first]


def test_auto_starts_with_the_profiles_cells_and_climbs_with_the_attacks_that_scale(cells):
    plain, climbing = cells("auto"), cells("auto", budget="240k")
    assert [cell.id for cell in climbing[:3]] == [cell.id for cell in plain]
    assert [(cell.attack.name, cell.budget.flops / plain[0].budget.flops) for cell in climbing[3:]] == [
        ("sem", 4),
        ("ft-all", 4),
        ("sem", 16),
        ("ft-all", 16),
    ]
    assert blank_record(climbing[0]).provenance.command == blank_record(plain[0]).provenance.command


def test_the_ladder_stops_at_a_break_by_the_mean_over_seeds(cells):
    matrix = cells("auto", budget="240k", seeds=[1, 2])
    blank = blank_record(matrix[0])

    def skipped(rung, *figures, status="ok"):
        ran = [cell for cell in matrix if (cell.rung, cell.attack.name) == (rung, "sem")]
        made = (blank.model_copy(update={"status": status, "metrics": {"recovered": one}}) for one in figures)
        records = {cell.id: record for cell, record in zip(ran, made, strict=False)}
        return sorted((cell.rung, cell.attack.name) for cell in needless_cells(matrix, records))[::2]

    assert skipped(1, 0.9) == skipped(1, 0.9, 0.05) == []
    assert skipped(1, 0.7, 0.4) == [(1, "ft-all"), (2, "ft-all"), (2, "sem")]
    assert skipped(0, 0.7, 0.4) == [(1, "ft-all"), (1, "sem"), (2, "ft-all"), (2, "sem")]
    assert skipped(0, None, None, status="not_applicable") == [(1, "sem"), (2, "sem")]


@pytest.mark.parametrize("budget", ["0.123s", "77k"])
def test_a_records_command_and_a_workers_job_give_the_same_cell(budget, cells):
    (cell,) = cells("sem", budget=budget)
    words = shlex.split(blank_record(cell).provenance.command)
    values = dict(zip(words[2::2], words[3::2], strict=True))
    again = {"flops": float(values["--flops"]), "query_tokens": values.get("--query-tokens")}
    assert again["query_tokens"] or {"query_tokens": None} in [parse_values(w) for w in words if "=" in w]
    assert cells("sem", **again)[0].id == cell.id == Job.of(cell, [], None).open().id


def test_a_time_bounds_the_queries_that_are_tokenized(cells):
    (short,), (long,) = cells("sem", budget="1ms"), cells("sem", budget="10ms")
    assert long.query_supply == pytest.approx(10 * short.query_supply, rel=1e-4)
    assert short.query_supply > short.budget.flops / short.setup.shape.model_flops / 3


def test_pass_tokens_is_no_part_of_an_id(cells):
    assert cells("sem", pass_tokens=64)[0].id == cells("sem")[0].id
