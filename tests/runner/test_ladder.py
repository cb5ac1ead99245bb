"""`--budget`, and the ladder that `--attack auto` climbs."""

import shlex
from functools import partial

import pytest
from suites import only_standard

import bench
from bench.records.schema import Cost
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
    only_standard(monkeypatch, "private", "untrained", "sem", "ft-all")
    for name in ("sem", "ft-all"):
        monkeypatch.setattr(registry.attacks.get(name), "scales", True)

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
    plain, every = cells("auto"), cells("auto", budget="240k")
    climbing = [cell for cell in every if cell not in needless_cells(every, {})]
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
        return sorted((cell.rung, cell.attack.name) for cell in needless_cells(matrix, records) if cell.attack.scales)[
            ::2
        ]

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


def test_a_closed_form_climbs_only_while_its_caps_cut_it_short(cells):
    matrix = cells("auto", budget="240k")
    first, second, third = (cell for cell in matrix if cell.attack.name == "untrained")

    def wanted(*shares):
        spent = {
            cell: Cost(flops=share * cell.budget.flops) for cell, share in zip([first, second], shares, strict=False)
        }
        records = {
            cell.id: blank_record(cell).model_copy(update={"status": "ok", "cost": spent[cell]}) for cell in spent
        }
        return [cell not in needless_cells(matrix, records) for cell in (second, third)]

    assert wanted() == wanted(0.1) == [False, False]
    assert wanted(0.9) == wanted(0.9, 0.3) == [True, False]
    assert wanted(0.9, 0.9) == [True, True]


def test_a_run_climbs_until_the_break_and_twins_share_the_long_attack(world, command, monkeypatch):
    only_standard(monkeypatch, "private", "untrained", "ft-all")
    monkeypatch.setattr(bench.Registry().attacks.get("ft-all"), "scales", True)
    flags = world.flags(flops=None, flops_per_parameter=8000, defaults={"ft-all": {"batch": 4, "lr": 1e-3}})
    twins = ["--defense", "layers:layers=0", "--defense", "layers:layers=0-0"]
    status, out, _ = command("run", *twins, "--attack", "auto", "--budget", "0.1ms", *flags, "--wandb", "off")
    runs = sorted((r for r in bench.Store().records() if r.attack.name == "ft-all"), key=lambda r: r.budget.flops)
    first, second = ([r for r in runs if r.defense.params["layers"] == name] for name in ("0", "0-0"))
    assert status == 0
    assert [r.metrics["recovered"] >= 0.5 for r in first] == [*[False] * (len(first) - 1), True] != [True]
    assert [r.attack.notes.get("same_run_as") for r in second] == [r.id for r in first]
    assert ("At each budget" in out, "FLOP/s, peak " in out, "Through layers:layers=0-0, a copy costs " in out) == (
        True,
    ) * 3
    (alone,) = world.run("layers:layers=0-0", second[0].attack.label, "alone", flops=second[0].budget.flops)
    assert (alone.id, alone.items, alone.curve) == (second[0].id, second[0].items, second[0].curve)
