import math

import pytest

from bench import testing as tiny
from bench.models.codec import Codec
from bench.tasks.labels import class_labels, extensions, share_right, without_extensions


def test_only_answers_that_recur_are_labels():
    assert class_labels([["yes"], ["no"]] * 3) == ["no", "yes"]
    assert class_labels([["yes"], ["no"], ["maybe"]] * 2) == []
    assert class_labels([[str(number)] for number in range(21)] * 9) == []


def test_a_label_can_win_against_one_that_it_opens_with():
    chances = {"1": 0.9, "10": 0.7, "100": 0.1, "2": 0.1}
    longer = extensions(list(chances), Codec(tiny.tokenizer()))
    own = without_extensions({label: math.log(chance) for label, chance in chances.items()}, longer)
    assert [math.exp(logprob) for logprob in own.values()] == pytest.approx([0.2, 0.6, 0.1, 0.1])
    assert share_right(own, ["10"]) == 1
