"""The ranking rule, on records with known figures."""

import json

import pytest
from made_up_records import record, row, run_of

import bench
from bench.metrics.comparison import compared
from bench.records.tracks import PRIVATE


def board(*rows, **filters):
    (found,) = bench.leaderboard([record for records in rows for record in records], **filters).boards
    return found


def test_a_defense_is_judged_by_its_strongest_attack_and_any_variant_counts():
    variants = [record("a", "ft-all:lr=1", 0.7), record("a", "ft-all:lr=2", 0.1)]
    found = board(row("a", "sem", 0.3), variants, row("b", "sem-tuned", 0.5))
    assert [(r.rank, r.defense, r.strongest.attack) for r in found.rows] == [
        (1, "b", "sem-tuned"),
        (2, "a", "ft-all:lr=1"),
    ]
    assert [r.strongest.recovered for r in found.rows] == pytest.approx([0.5, 0.7])


def test_rows_are_ordered_by_the_cost_of_half_and_tie_where_neither_is_clearly_safer():
    cheap = row("cheap", "sem", 0.6, cost={"flops": 1e12})
    dear = row("dear", "sem", 0.8, cost={"flops": 5e12}, half_at=1e9)  # A milestone doesn't count.
    alike = row("alike", "sem", 0.8, cost={"flops": 4.9e12})
    found = board(cheap, dear, alike, row("good", "sem", 0.1), row("last", "sem", 1))
    assert [(r.defense, r.rank, r.tied) for r in found.rows] == [
        ("good", 1, False),
        ("last", 2, False),
        ("dear", 3, True),
        ("alike", 3, True),
        ("cheap", 5, False),
    ]
    assert [r.half and r.half.flops for r in found.rows] == [None, 1.97e13, 5e12, 4.9e12, 1e12]


def test_a_row_gains_no_rank_from_having_been_tested_less():
    further = [*row("further", "sem", 0.1), record("further", "heal", 0.4, **run_of(1e15))]
    assert [(r.defense, r.rank) for r in board(row("less", "sem", 0.1), further).rows] == [("further", 1), ("less", 1)]


def ranks(**seeds):
    """Each defense's rank, given what its strongest attack recovers at each seed."""
    others = [attack for attack in PRIVATE.attacks if attack != "sem"]
    strongest = ([record(name, "sem", value, seed=seed) for seed, value in enumerate(seeds[name])] for name in seeds)
    rest = [record(name, attack, -1 / 3) for name in seeds for attack in others]
    return {found.defense: found.rank for found in board(*strongest, rest).rows}


@pytest.mark.parametrize(
    ("a", "b", "rank_of_b"),
    [
        pytest.param([-0.1], [0.02], 1, id="both at chance"),
        pytest.param([-0.1], [0.12], 2, id="one above chance"),
        pytest.param([0.4, 0.4, 0.4], [0.45, 0.45, 0.45], 2, id="a steady lead"),
        pytest.param([0.3, 0.4, 0.5], [0.35, 0.45, 0.55], 1, id="the same lead within the seeds' spread"),
        pytest.param([0.3, 0.4, 0.5] * 12, [0.35, 0.45, 0.55] * 12, 2, id="which more seeds bring out"),
        pytest.param([0.0], [0.4, 0.9], 2, id="two seeds far apart that both lead"),
    ],
)
def test_a_lead_counts_only_beyond_chance_and_the_luck_of_training(a, b, rank_of_b):
    assert ranks(a=a, b=b) == {"a": 1, "b": rank_of_b}


def test_unsteady_seeds_dont_lift_a_row_above_one_that_gives_up_less():
    assert ranks(safe=[0], steady=[0.3], unsteady=[0, 0.9]) == {"safe": 1, "steady": 2, "unsteady": 2}


def test_seeds_are_averaged_before_the_strongest_attack_is_chosen():
    lucky = [record("a", "ft-all", value, seed=seed) for seed, value in [(1, 0.9), (2, 0.0)]]
    steady = [record("a", "sem", value, seed=seed) for seed, value in [(1, 0.4), (2, 0.6)]]
    best = board(row("a", "sem", 0.5), lucky, steady).rows[0].strongest
    assert (best.attack, best.seeds) == ("sem", [1, 2, 42])
    assert (best.recovered, *best.seed_range) == pytest.approx((0.5, 0.4, 0.6))
    assert best.interval[0] < 0.5 < best.interval[1]


@pytest.mark.parametrize(
    ("records", "why"),
    [
        (row("x", "sem", 0, without=["sem-tuned"]), "not run: sem-tuned"),
        ([*row("x", "sem", 0, without=["ft-all"]), record("x", "ft-all:lr=0")], "not run: ft-all"),
        ([*row("x", "sem", 0), record("x", "sem", status="failed", seed=1)], "failed: sem"),
        (row("x", "sem", 0, utility=0.7), "keeps only 70%"),
        (row("x", "sem", 0, releases=True), "no tested attack aims at"),
    ],
)
def test_a_doubtful_row_has_no_rank_and_pushes_no_other_down(records, why):
    apart, ranked = board(records, row("a", "sem", 0.9)).rows
    assert (ranked.rank, apart.rank) == (1, None)
    assert why in "; ".join(apart.unranked)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({}, ["at seed 42 its attacks met different layers, [0, 1] or [97]: run them on one machine"]),
        ({"seed": 1}, []),
        ({"status": "failed"}, []),
    ],
)
def test_a_defense_that_chose_other_layers_at_the_same_seed_is_not_ranked(fields, why):
    elsewhere = record("a", "guess", 0.1, **fields)
    elsewhere.defense.secured_layers = [0, 1]
    assert board(row("a", "sem", 0.3), [elsewhere]).rows[0].unranked == why


@pytest.mark.parametrize(("layers", "warnings"), [([97], ["weaker_attack_won"]), ([0, 1], [])])
def test_an_attack_is_beaten_only_by_one_that_met_the_same_layers(layers, warnings):
    beaten = record("a", "sem", 0.1)
    beaten.defense.secured_layers = layers
    assert compared([beaten], [record("a", "ft-all", 0.9)])[0].warnings == warnings


def test_only_the_newest_version_of_an_attack_is_the_standard_one():
    newer, failed = record("new", "sem", 0.3, version=2), record("new", "sem", status="failed", seed=1)
    new, old = board(row("old", "sem", 0.1), row("new", "ft-all", 0.1, without=["sem"]), [newer, failed]).rows
    assert (new.defense, new.rank, old.unranked) == ("new", 1, ["not run: the newest sem"])


def test_a_later_record_of_a_cell_cant_push_out_a_stronger_result():
    later = [record("a", "sem", status="not_applicable"), record("a", "sem", 0.1)]
    for found in later:
        found.provenance.created = "2099"
    assert board(row("a", "sem", 0.9), later).rows[0].strongest.recovered == pytest.approx(0.9)


def test_records_that_json_printed_open_and_rank_without_a_seal(tmp_path):
    (path := tmp_path / "saved.json").write_text(json.dumps([r.model_dump(mode="json") for r in row("a", "sem", 0.5)]))
    (checked,) = bench.verify(path)
    assert (checked.problems, len(checked.records), "no seal" in checked.remarks[0]) == (
        [],
        len(PRIVATE.attacks),
        True,
    )
    assert bench.leaderboard(path).boards[0].rows[0].rank == 1


def test_a_note_names_the_query_mixes_that_were_short():
    mixes = [{"name": name, "digest": "d", "composition": {}, "missing": []} for name in ("whole", "short")]
    assert not any("lacked" in note for note in board([record("a", "distill", queries=mixes)]).notes)
    mixes[1]["missing"] = ["a source"]
    notes = board([record(defense, "distill", queries=mixes) for defense in "ab"]).notes
    assert "These query mixes lacked some of their published rows: short." in notes


def test_a_table_holds_one_set_of_items_at_every_budget_and_dtype():
    fewer = record("b", "sem", 0.1)
    for items in fewer.items.values():
        items.index = [index + 1 for index in items.index]
    larger = {"group": "larger", "budget": {"flops": 1e14}, "dtype": "bfloat16"}
    others = [fewer, record("c", "sem", items="other"), record("d", "sem", **larger)]
    crashed = record("e", "sem", status="failed", **larger)
    boards = bench.leaderboard([*row("a", "sem", 0.5), *others, crashed]).boards
    assert [sorted(r.defense for r in found.rows) for found in boards[:1]] == [["a", "d", "e"]]
    assert len({found.group for found in boards}) == len(boards) == 3
    assert ([budget.flops for budget in boards[0].budgets], boards[0].dtype) == ([2e13, 1e14], "bfloat16, float32")


def test_filters_take_names_and_labels_and_an_attack_filter_is_said():
    rows = [row("a", "sem", 0.5), row("a:k=2", "sem", 0.2), row("b", "ft-all", 0.1)]
    assert [r.defense for r in board(*rows, defenses="A").rows] == ["a:k=2", "a"]
    assert [r.defense for r in board(*rows, defenses="a:k=2", models="model").rows] == ["a:k=2"]
    only = board(*rows, attacks="ft_all")
    assert (only.attacks, only.rows[-1].defense) == (["ft-all"], "b")
    for format in ("md", "latex", "html"):
        text = bench.render_leaderboard(bench.leaderboard(rows[0], attacks="ft-all"), format)
        assert "Only ft-all counted" in text
    with pytest.raises(bench.InputError, match="Did you mean 'sem'"):
        board(*rows, attacks="sam")


def test_folders_merge_with_each_cell_once_and_an_edited_record_is_left_out(tmp_path, caplog):
    first, second = bench.Store(tmp_path / "first"), bench.Store(tmp_path / "second")
    records = row("a", "sem", 0.5)
    for found in [*records[1:], record("a", "untrained", status="failed"), edited := record("b", "sem", 0.9)]:
        first.put(found)
    for found in records[:3]:
        second.put(found)
    path = first.folder / "records" / f"{edited.id}.json"
    path.write_text(path.read_text().replace('"kl":1.0', '"kl":9.0'))
    merged = bench.leaderboard([first.folder, second.folder])
    assert sorted(found.id for found in merged.records) == sorted(found.id for found in records)
    assert merged.boards[0].rows[0].rank == 1
    assert f"{path} is left out" in caplog.text
