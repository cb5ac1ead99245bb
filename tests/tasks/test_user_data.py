import json

import pytest
import torch
from world import write

from bench import testing as tiny
from bench.common.errors import InputError
from bench.data.folder import DataFolder
from bench.data.user_files import notices
from bench.models.codec import Codec
from bench.models.inference import likelihood
from bench.models.inference.predictor import Predictor
from bench.tasks.registry import TaskOptions, open_eval_data

CODEC = Codec(tiny.tokenizer())


@pytest.fixture(scope="module")
def predictor():
    return Predictor(tiny.network(layers=1, max_position_embeddings=128), CODEC)


@pytest.fixture
def task(tmp_path):
    def opened(rows):
        (tmp_path / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return open_eval_data(tmp_path / "own.jsonl", TaskOptions(DataFolder()))

    return opened


def outcome(task, predictor):
    return task.score(predictor, lambda *_: None)["eval-data"]


def test_multiple_choice_is_right_where_the_network_prefers_the_right_letter(task, predictor):
    def logprob(prompt, letter):
        start, ids = len(CODEC.encode(prompt)), torch.tensor([CODEC.encode(f"{prompt} {letter}")])
        logprobs = predictor.net(ids).logits[0, :-1].log_softmax(-1)
        return logprobs.gather(1, ids[0, 1:, None])[start - 1 :].sum().item()

    best = max("ABC", key=lambda letter: logprob("Which?\nA. x\nB. y\nC. z\nAnswer:", letter))
    rows = [{"question": "Which?", "choices": list("xyz"), "answer": letter} for letter in "ABC"]
    found = outcome(task(rows), predictor)
    assert [item.score for item in found.items] == [letter == best for letter in "ABC"]
    assert (found.metric, found.chance) == ("acc", pytest.approx(1 / 3))


def test_any_listed_answer_is_right(task, predictor, monkeypatch):
    def believed(_, requests, *args):
        texts = ["".join(map(CODEC.decode, request)) for request in requests]
        return [likelihood.Likelihood(-1.0 if text in ("Sky? azure", "Grass? lime") else -9.0, False) for text in texts]

    monkeypatch.setattr(likelihood, "likelihoods", believed)
    rows = [{"question": "Sky?", "answer": ["blue", "azure"]}, {"question": "Grass?", "answer": ["green", "lime"]}]
    firsts = [{**row, "answer": row["answer"][0]} for row in rows]
    assert [outcome(task(one), predictor).score for one in (rows, firsts)] == [1, 0.5]
    assert task(rows).identity() != task(firsts).identity()


def test_a_prompt_that_the_model_cannot_read_whole_is_refused(task, predictor):
    rows = [{"question": "Why?", "answer": "a"}, {"context": "On and on. " * 100, "question": "Who?", "answer": "b"}]
    with pytest.raises(InputError, match=r"line 2 is [\d,]+ tokens long.*at most 128"):
        outcome(task(rows), predictor)


def test_answers_that_are_cut_and_rows_that_are_not_scored_are_counted(task, caplog):
    rows = [("One?", "word " * 50), ("Two?", "b"), ("One?", "b")]
    task([{"question": question, "answer": answer} for question, answer in rows]).identity()
    assert "1 of 3 answers are scored on their first 160 characters" in caplog.text
    assert "are not scored: 1, such as" in caplog.text


def test_questions_beside_an_unknown_column_are_not_scored_as_plain_text(task):
    with pytest.raises(InputError, match="If one of 'verdict' holds them"):
        task([{"question": "Why is it so?", "verdict": "a"}, {"question": "Who is it?", "verdict": "b"}]).identity()


def test_every_command_says_once_how_it_read_the_files(world, command):
    run = ("run", "--defense", "none", "--attack", "untrained")
    for arguments in (run, run, ("plan", *run[1:]), ("eval",)):
        notices._log_once.cache_clear()  # Each command is a new process.
        status, _, err = command(*arguments, *world.flags())
        counts = [err.count(f"rows of {path.name}:") for path in (world.queries, world.eval_data)]
        assert (status, counts) == (0, [1, 1]), err


def test_a_run_says_how_many_queries_it_cut(world, tmp_path, caplog):
    rows = [{"system": "s" * 40 * (n % 2), "question": f"{n} a", "answer": "S"} for n in range(40)]
    queries = write(tmp_path / "long.jsonl", rows)
    world.run("none", "untrained", tmp_path, queries=str(queries), query_length=32)
    assert "rows of long.jsonl fill the 32 tokens" in caplog.text


@pytest.mark.parametrize(("right", "chance"), [("A" * 14 + "BC" * 3, 0.7), ("A" * 8 + "BC" * 6, 1 / 3)])
def test_always_giving_a_clearly_commonest_option_is_a_guess(right, chance, task, predictor):
    rows = [{"question": f"Is it {n}?", "choices": list("xyz"), "answer": letter} for n, letter in enumerate(right)]
    assert outcome(task(rows), predictor).chance == pytest.approx(chance)
