"""Seeded property tests of the parsers, the records' round trip and the statistics."""

import json

import made_up_records
import numpy as np
import pytest
import yaml
from bench.attacks.privacy.intervals import of_auc, of_mean, of_rate
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import bench
from bench.common.yaml_files import read_yaml
from bench.metrics import ratios
from bench.metrics.gain import gain_of
from bench.metrics.leads import SeedScores, recovered_over_seeds
from bench.metrics.ratios import Paired
from bench.records.schema import Items
from bench.records.seal import parse_record, record_json, seal_broken
from bench.runner.settings import Settings, read_config, resolve_settings
from bench.runner.specs import create_all, format_spec, parse_values

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
NAMES = st.from_regex(r"[a-z][a-z_]{0,6}", fullmatch=True)
NUMBERS = st.integers(-(10**12), 10**12) | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
REGISTRY = bench.Registry()


@seeded
@given(st.dictionaries(NAMES, VALUES, max_size=4))
def test_parameters_survive_the_command_line(params):
    """A number or a truth value comes back as its text, which the field's type converts."""
    wanted = {key: json.dumps(value) if isinstance(value, int | float) else value for key, value in params.items()}
    assert parse_values(format_spec("name", params).partition(":")[2]) == wanted


@seeded
@given(st.sampled_from(["sem", "ft-all", "distill", "mia"]), st.text('lrbatchsizes=,:[]{}"\\ 1e-.nul', max_size=30))
def test_any_spec_gives_a_plugin_or_a_message(name, text):
    try:
        (plugin,) = create_all(REGISTRY.attacks, [f"{name}:{text}"], {})
    except bench.InputError:
        return
    assert create_all(REGISTRY.attacks, [format_spec(name, plugin.params)], {}) == [plugin]


@seeded
@given(st.dictionaries(NAMES, VALUES, min_size=1, max_size=4), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_yaml_reads_the_same_however_it_was_saved(tmp_path, content, ending, mark):
    # Quoted, since PyYAML writes for YAML 1.1, where 1e3 is text.
    text = yaml.safe_dump(content, default_style='"', width=1000).replace("\n", ending)
    (tmp_path / "c.yaml").write_bytes(text.encode("utf-8-sig" if mark else "utf-8"))
    assert read_yaml(tmp_path / "c.yaml") == content


@settings(seeded, max_examples=300)
@given(st.dictionaries(st.sampled_from([*Settings.model_fields, "models", "attacks"]), VALUES, min_size=1, max_size=2))
def test_any_config_gives_settings_or_a_message(tmp_path, content):
    (tmp_path / "c.yaml").write_text(json.dumps(content))
    try:
        settled = resolve_settings(read_config(tmp_path / "c.yaml"), "quick")
    except bench.InputError:
        return
    assert resolve_settings(settled.model_dump(), "quick") == settled


@seeded
@given(st.text(), st.dictionaries(st.text(), st.none() | NUMBERS), st.dictionaries(NAMES, VALUES), st.integers())
def test_a_record_comes_back_as_it_was_stored(reason, metrics, notes, seed):
    record = made_up_records.record("solid", "sem", status="failed", reason=reason, metrics=metrics, seed=seed)
    record.defense.notes = notes
    content = json.loads(record_json(record))
    assert parse_record(content, "") == record
    assert not seal_broken(content)
    assert seal_broken({**content, "reason": reason + "x"})


@seeded
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=8, max_size=60), st.randoms(use_true_random=False))
def test_recovered_ignores_the_items_order_and_is_one_for_the_victim_itself(items, shuffler):
    items = [(True, True), *items]
    rows = [Paired("a", 0, *map(list, zip(*some, strict=True))) for some in (items, shuffler.sample(items, len(items)))]
    assert ratios.recovered(rows[:1]) == pytest.approx(ratios.recovered(rows[1:]))
    assert ratios.recovered([Paired("a", 0, rows[0].victim, rows[0].victim)]) == 1


@seeded
@given(*[st.lists(st.integers(0, 9), min_size=2, max_size=30)] * 2)
def test_the_aucs_interval_holds_it_and_mirrors_when_the_sides_swap(positives, negatives):
    auc = np.mean([(p > n) + (p == n) / 2 for p in positives for n in negatives])
    (low, high), swapped = (of_auc(*map(np.array, sides)) for sides in ((positives, negatives), (negatives, positives)))
    assert low - 1e-9 <= auc <= high + 1e-9
    assert swapped == pytest.approx((1 - high, 1 - low))


SKILL, ITEMS = 0.7, 100
TEMPLATE = made_up_records.record("solid", "sem")


def cells(draws, *copied):
    """Records on the same items. Each replica has the victim's answer with its chance, and otherwise guesses."""
    victims = {task: draws.random(ITEMS) < SKILL for task in TEMPLATE.items}
    for share in copied:
        items = {}
        for task, victim in victims.items():
            replica = np.where(draws.random(ITEMS) < share, victim, draws.random(ITEMS) < made_up_records.CHANCE)
            items[task] = Items(index=range(ITEMS), victim=1.0 * victim, deployed=1.0 * victim, replica=1.0 * replica)
        yield TEMPLATE.model_copy(update={"items": items})


def gain(draws):
    (record,) = cells(draws, 0.5)
    return gain_of(record.scores, record.items)[1]["gain"]


def lead_over(ours, theirs):
    return SeedScores(ours).lead_over(SeedScores(theirs) if theirs else None)


def lead_over_seeds(draws, luck, ours, theirs):
    """Each seed copies more or less of the victim, by its own luck."""
    records = list(cells(draws, *draws.normal(0.6, luck, ours), *draws.normal(0.4, luck, theirs)))
    return lead_over(records[:ours], records[ours:])


TRIALS = {
    "a cell": (0.6, lambda draws: recovered_over_seeds(list(cells(draws, 0.6)))),
    "three seeds": (0.6, lambda draws: recovered_over_seeds(list(cells(draws, 0.6, 0.6, 0.6)))),
    "a lead": (0.3, lambda draws: lead_over(*([record] for record in cells(draws, 0.8, 0.5)))),
    "no lead": (0.0, lambda draws: lead_over(*([record] for record in cells(draws, 0.7, 0.7)))),
    "a lead over steady seeds": (0.2, lambda draws: lead_over_seeds(draws, 0, 3, 3)),
    "a lead over lucky seeds": (0.2, lambda draws: lead_over_seeds(draws, 0.12, 3, 3)),
    "a lead over two seeds and five": (0.2, lambda draws: lead_over_seeds(draws, 0.05, 2, 5)),
    "a lead over chance": (0.6, lambda draws: lead_over_seeds(draws, 0.05, 3, 0)),
    "a gain": (-0.5 * (SKILL - made_up_records.CHANCE), gain),
    "a rate": (0.4, lambda draws: of_rate(draws.random(32) < 0.4)),
    "a paired rate": (0.2, lambda draws: of_mean(draws.choice([-1, 0, 1], 32, p=[0.1, 0.6, 0.3]))),
    "an AUC": (norm.cdf(0.5**0.5), lambda draws: of_auc(draws.normal(1, 1, 200), draws.normal(0, 1, 200))),
}


@pytest.mark.parametrize("name", TRIALS)
def test_intervals_cover_the_truth_in_92_to_98_of_100_trials(name):
    (truth, interval), draws = TRIALS[name], np.random.default_rng(0)
    assert 0.92 <= np.mean([low <= truth <= high for low, high in (interval(draws) for _ in range(500))]) <= 0.98
