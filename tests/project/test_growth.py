"""Ten times the input takes about ten times the work. Python calls are counted, since seconds vary."""

import cProfile
import random

from made_up_records import record

import bench
from bench.data.overlap import Overlap
from bench.data.samples import Sample
from bench.metrics import ratios
from bench.records.tracks import PRIVATE

TEMPLATE = "Read the message below and say which of our teams should answer it:"


def calls(work, *arguments):
    profile = cProfile.Profile()
    profile.runcall(work, *arguments)
    return sum(entry.callcount for entry in profile.getstats())


def board(defenses, seeds):
    attacks = ["untrained", "ft-all", "ft-closed", "ft-tuned", "sem", "sem-tuned"]
    shares = (place / 300 for place in random.Random(0).sample(range(300), 300))
    return [record(f"d{d}", a, next(shares), seed=s) for d in range(defenses) for a in attacks for s in range(seeds)]


def test_a_leaderboard_resamples_a_record_no_more_often_among_ten_times_the_defenses():
    found = []
    for records in (board(4, 1), board(40, 1)):
        ratios._means.cache_clear()
        bench.leaderboard(records)
        found.append(ratios._means.cache_info().misses)
    assert found[1] < 12 * found[0]


def test_a_leaderboard_does_not_set_each_record_against_every_other():
    bench.leaderboard(board(2, 2))
    assert calls(bench.leaderboard, board(2, 20)) < 12 * calls(bench.leaderboard, board(2, 2))


def test_a_plan_works_out_once_what_a_cells_seeds_share(world, tmp_path):
    def plan(seeds):
        return bench.forecast("darknetz", PRIVATE.attacks, out=tmp_path, **world.settings(seeds=list(range(seeds))))

    plan(1)
    assert (calls(plan, 22) - calls(plan, 2)) / 20 / len(PRIVATE.attacks) < 600


def test_prompts_of_one_template_are_not_compared_in_pairs():
    class Counted(set):
        def __contains__(self, words):
            looked_up.append(words)
            return super().__contains__(words)

    draw, found = random.Random(0), []
    for count in (100, 1000):
        texts = [f"{TEMPLATE} {draw.sample(range(999), draw.randrange(9, 15))}" for _ in range(count)]
        overlap, looked_up = Overlap(texts[::2]), []
        overlap._long = Counted(overlap._long)
        assert [overlap.holds(Sample(f"Hello. {text}", "sales")) for text in texts] == [True, False] * (count // 2)
        found.append(len(looked_up))
    assert found[1] < 12 * found[0]
