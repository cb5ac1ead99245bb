"""The tokenized queries of a run, and of an attack's further mix."""

from made_up_benchmarks import write
from world import rows

from bench.data.samples import Sample
from bench.models.batch import Query
from bench.runner.corpus import _Prefix


def test_each_cap_gets_its_own_prefix_and_no_sample_is_tokenized_twice():
    encoded = []

    def encode(sample):
        encoded.append(sample.answer)
        return Query((0,) * len(sample.answer))

    samples = [Sample("", text) for text in ("aa", "scored", "bbb", "c", "scored", "dddd", "ee")]
    prefix = _Prefix(samples, lambda sample: sample.answer == "scored", encode)
    found = {cap: prefix.up_to(cap) for cap in (5, 1, 9, 2)}
    assert {cap: ([*map(len, queries)], skipped) for cap, (queries, skipped) in found.items()} == {
        1: ([], 0),
        2: ([2], 1),
        5: ([2, 3], 1),
        9: ([2, 3, 1], 2),
    }
    assert encoded == ["aa", "bbb", "c", "dddd"]


def test_web_text_is_optional_is_in_the_id_and_holds_no_scored_item(world, tmp_path):
    def run():
        (record,) = world.run("none", "heal:web=true", tmp_path / "out", data_dir=tmp_path / "data", limit=64)
        assert record.status == "ok"
        return record

    (tmp_path / "data").mkdir()
    without = run()
    scored = [row["prompt"] for row in rows([600, 601])]
    write(tmp_path / "data", "train/c4", "train", [{"text": text} for text in [*scored, "A page.", "Another page."]])
    with_web = run()
    assert (without.queries[1].composition, without.queries[1].missing) == ({}, ["c4"])
    assert (with_web.queries[1].composition, with_web.queries[1].overlap_removed) == ({"c4": 4}, 2)
    assert with_web.id != without.id
