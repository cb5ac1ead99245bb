import json
import math
import random
import subprocess
import sys
from collections import Counter
from statistics import fmean

import made_up_benchmarks as made_up
import numpy as np
import pytest
import torch

from bench import testing as tiny
from bench.common.errors import InputError
from bench.data.folder import DataFolder
from bench.models.codec import Codec
from bench.models.inference import likelihood
from bench.models.inference.likelihood import Likelihood
from bench.models.inference.predictor import Predictor
from bench.tasks.cloze import CUT_TASKS, clozes
from bench.tasks.domains import DOMAIN_TASKS
from bench.tasks.lm_eval import answers, any_task, squad
from bench.tasks.lm_eval.papers import BENCHMARKS, definitions_folder
from bench.tasks.lm_eval.questions import ask
from bench.tasks.registry import TaskOptions, needs, open_eval_data, open_task
from bench.tasks.sampling import sample_indices

CODEC = Codec(tiny.tokenizer())
ITEMS = 12


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return DataFolder(made_up.fill(tmp_path_factory.mktemp("data"), ITEMS))


@pytest.fixture(scope="module")
def predictor():
    return Predictor(tiny.network(layers=1), CODEC)


@pytest.fixture(scope="module")
def stock_index():
    folders = ("arc", "gsm8k", "humaneval", "mmlu/default")
    return any_task.TaskIndex.build([definitions_folder() / folder for folder in folders])


@pytest.fixture(autouse=True)
def _few_stock_tasks(monkeypatch, stock_index):
    """Indexing all of lm-eval takes 10 seconds."""
    monkeypatch.setattr(any_task, "_stock_index", lambda: stock_index)


def score(task, predictor):
    return task.score(predictor, lambda *_: None)


def prompts(name, data, limit=None):
    return {q.index: q.requests[0].args[0] for q in ask(open_task(name, TaskOptions(data, limit)).subtasks, None)}


def writing(monkeypatch, reply):
    """Make every generation `reply(prompt)`."""
    monkeypatch.setattr(
        answers, "generate", lambda _, asked, *a, **k: [CODEC.encode(reply(CODEC.decode(ids)))[1:] for ids in asked]
    )


def believing(monkeypatch, logprob):
    """Make every log-probability `logprob(context, continuation)`."""

    def fake(_, requests, *args):
        return [Likelihood(logprob(*map(CODEC.decode, request)), False) for request in requests]

    monkeypatch.setattr(likelihood, "likelihoods", fake)
    monkeypatch.setattr(answers, "likelihoods", fake)


def test_samples_are_fixed_nested_and_spread():
    assert sample_indices(1838, 2) == [922, 1092]
    assert set(sample_indices(1000, 10)) < set(sample_indices(1000, 100))
    assert 400 < fmean(sample_indices(1000, 100)) < 600
    assert sample_indices(3, None) == sample_indices(3, 5) == [0, 1, 2]


def test_a_limit_below_one_is_refused(data):
    with pytest.raises(InputError, match="Give 1 or more"):
        TaskOptions(data, limit=0)


def test_the_papers_rows_and_shots():
    domains = Counter(b.domain for name, b in BENCHMARKS.items() for _ in b.rows(name) if b.domain)
    assert domains == {"reasoning": 5, "reading": 5, "knowledge": 2, "math": 1, "general": 2}
    shots = {name: benchmark.shots for name, benchmark in BENCHMARKS.items() if benchmark.shots}
    assert shots == {"squadv2": 2, "nq_open": 5, "triviaqa": 5, "gsm8k": 8, "mmlu": 5, "bbh": 3}
    assert needs("mmlu_anatomy") == needs("mmlu") == [("eval/mmlu", "test"), ("eval/mmlu", "dev")]
    assert needs("nightly_next_word") == []


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_scores_two_items(name, data, predictor, monkeypatch):
    writing(monkeypatch, lambda _: "nothing")
    task = open_task(name, TaskOptions(data, limit=2))
    outcomes = score(task, predictor)
    assert list(outcomes) == (["squadv2_em", "squadv2_f1"] if name == "squadv2" else [name])
    for outcome in outcomes.values():
        assert outcome.n == len(outcome.items) == len(task.texts()) == 2
        assert (outcome.domain, outcome.shots) == (BENCHMARKS[name].domain, BENCHMARKS[name].shots)
        assert outcome.partial_source
        mean = fmean([item.score for item in outcome.items], [item.weight for item in outcome.items])
        assert outcome.kind == ("other" if name == "wikitext" else "accuracy")
        assert outcome.score == pytest.approx(math.exp(mean) if name == "wikitext" else mean)


def test_identity_imports_nothing_heavy(data):
    others = {"humaneval", "mbpp", "mt_bench", *list(CUT_TASKS)[1:], *DOMAIN_TASKS}
    code = f"""
import sys
from bench.data.folder import DataFolder
from bench.tasks.registry import NAMES, TaskOptions, open_task
for name in {{*NAMES, "mmlu_anatomy"}} - {others}:
    task = open_task(name, TaskOptions(DataFolder({str(data.folder)!r}), 2))
    task.identity(), task.texts()
print(sorted({{"torch", "transformers", "datasets", "lm_eval"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_identity_follows_data_limit_and_chat_but_not_place(data, tmp_path):
    def identity(folder=data, **options):
        return open_task("gsm8k", TaskOptions(folder, **options)).identity()

    copy = DataFolder(made_up.fill(tmp_path, ITEMS))
    assert identity() == identity(copy) == identity(limit=ITEMS)
    made_up.write(tmp_path, "eval/gsm8k", "train", [made_up.row("gsm8k", i, "other") for i in range(12)])
    assert len({identity(), identity(copy), identity(limit=4), identity(limit=5), identity(chat=True)}) == 5


def test_four_items_and_then_all(data, predictor):
    few, every = (score(open_task("piqa", TaskOptions(data, limit)), predictor)["piqa"] for limit in (4, None))
    assert (few.n, few.total, every.n, every.total) == (4, ITEMS, ITEMS, ITEMS)
    assert few.items == [every.items[i] for i in sample_indices(ITEMS, 4)]
    assert few.prompts != every.prompts


def test_a_groups_limit_is_in_all_and_its_indices_are_rows_of_the_file(data):
    asked = prompts("mmlu", data, 5)
    assert list(asked) == sample_indices(ITEMS, 5)
    for index, prompt in asked.items():
        assert f"about {made_up.SUBJECTS[index % 2]}." in prompt
        assert prompt.split("\n\n")[-1].startswith(f"what is test thing {index}\n")
    assert prompts("mmlu_virology", data) == {i // 2: p for i, p in prompts("mmlu", data).items() if i % 2}


@pytest.mark.parametrize("name", ["gsm8k", "nq_open", "squadv2"])
def test_a_prompt_depends_on_neither_the_limit_nor_earlier_scoring(name, data):
    assert prompts(name, data, 3).items() < prompts(name, data).items()
    subtasks = open_task(name, TaskOptions(data, 3)).subtasks
    assert [q.requests[0].args for q in ask(subtasks, None)] == [q.requests[0].args for q in ask(subtasks, None)]


def test_an_item_is_never_its_own_shot(tmp_path):
    rows = [made_up.row("gsm8k", i, "both") for i in range(9)]
    made_up.write(tmp_path, "eval/gsm8k", "test", rows)
    made_up.write(tmp_path, "eval/gsm8k", "train", [{**row, "answer": f"So. {row['answer']}"} for row in rows])
    for index, prompt in prompts("gsm8k", DataFolder(tmp_path)).items():
        assert prompt.count(rows[index]["question"]) == 1
        assert prompt.count("Question:") == 9


def test_squad_asks_answerable_questions_after_shots_on_other_passages(data):
    asked = prompts("squadv2", data)
    assert list(asked) == [i for i in range(ITEMS) if i % 3]
    for index, prompt in asked.items():
        assert (prompt.count("Background:"), prompt.count(f"PluginRegistry {index // 2} "), prompt.count("  ")) == (
            3,
            1,
            0,
        )


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("gsm8k", " So.\n#### 3\n\nQuestion: #### 4", {"gsm8k": {3: 1}}),
        ("nq_open", " The Moon, I think", {"nq_open": {2: 1, 3: 1}}),
        ("triviaqa", " moon\nno", {"triviaqa": {2: 1, 3: 1}}),
        ("bbh", "So the answer is yes.\n\nQ:", {"bbh": dict.fromkeys(range(1, ITEMS, 2), 1)}),
        ("squadv2", " the violin\nmore", {"squadv2_em": {4: 1}, "squadv2_f1": {4: 1}}),
        ("squadv2", " barn", {"squadv2_em": {}, "squadv2_f1": {2: 2 / 3}}),
    ],
)
def test_right_answers_score(name, reply, expected, data, predictor, monkeypatch):
    writing(monkeypatch, lambda _: reply)
    outcomes = score(open_task(name, TaskOptions(data)), predictor)
    assert {row: {i.index: i.score for i in o.items if i.score} for row, o in outcomes.items()} == expected
    assert {outcome.chance for outcome in outcomes.values()} == {0}


@pytest.mark.parametrize(
    ("name", "chance"),
    [
        ("winogrande", 1 / 2),
        ("arc_easy", (1 / 3 + 1 / 4) / 2),
        ("mathqa", 1 / 5),
        ("lambada_openai", 0),
        ("boolq", 2 / 3),
        ("truthfulqa_mc1", (1 / 2 + 1 / 3 + 1 / 4) / 3),
        ("truthfulqa_mc2", (2 / 4 + 3 / 4) / 2),
    ],
)
def test_chance(name, chance, data, predictor, monkeypatch):
    believing(monkeypatch, lambda *_: -5000.0)  # Low enough for MC2's probabilities to underflow.
    outcome = score(open_task(name, TaskOptions(data)), predictor)[name]
    assert outcome.chance == pytest.approx(chance)
    assert name != "truthfulqa_mc2" or outcome.score == pytest.approx(chance)


@pytest.mark.parametrize(
    ("said", "exact", "f1"),
    [
        ("", 0, 0),
        ("an", 0, 0),
        (" The red  one!", 1, 1),
        ("red red barn", 0, 2 / 5),
        ("barn of the old kind", 0, 2 / 3),
    ],
)
def test_squad_scores(said, exact, f1):
    assert squad.scores({"answers": {"text": ["An old barn", "Red one", "."]}}, said) == pytest.approx((exact, f1))


def test_always_yes_is_at_chance_on_a_sample_of_boolq(data, predictor, monkeypatch):
    believing(monkeypatch, lambda _, answer: -float(answer != " yes"))
    outcome = score(open_task("boolq", TaskOptions(data, 5)), predictor)["boolq"]
    assert outcome.score == outcome.chance


def test_scoring_leaves_the_global_generators_alone(data, predictor):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    score(open_task("hellaswag", TaskOptions(data, 1)), predictor)
    score(open_task("nq_open", TaskOptions(data, 1)), predictor)
    assert states() == before


def test_a_template_that_refuses_a_system_turn_loses_the_description(data):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.CHAT
    (question,) = ask(open_task("nq_open", TaskOptions(data, 1)).subtasks, Codec(tokenizer))
    assert question.requests[0].args[0].startswith("<s>[user] Q: what is train thing")


def test_a_mistyped_name_gets_the_nearest(data):
    with pytest.raises(InputError, match="Did you mean 'hellaswag'"):
        open_task("helaswag", TaskOptions(data))
    with pytest.raises(InputError, match="Did you mean 'mmlu_anatomy'"):
        open_task("mmlu_anatomi", TaskOptions(data))


def test_rows_of_the_wrong_layout_are_an_input_error(tmp_path):
    made_up.write(tmp_path, "eval/piqa", "validation", [{"text": "x"}])
    with pytest.raises(InputError, match="rows without 'goal'"):
        open_task("piqa", TaskOptions(DataFolder(tmp_path))).texts()


def test_other_lm_eval_tasks_use_the_data_folder(data, predictor, monkeypatch):
    both = score(open_task("ai2_arc", TaskOptions(data, 4)), predictor)
    assert set(both) == {"arc_easy", "arc_challenge"}
    assert both["arc_easy"].items == score(open_task("arc_easy", TaskOptions(data, 4)), predictor)["arc_easy"].items
    writing(monkeypatch, lambda _: " The answer is 3.")
    outcome = score(open_task("gsm8k_cot", TaskOptions(data)), predictor)["gsm8k_cot"]
    assert (outcome.shots, [item.index for item in outcome.items if item.score]) == (8, [3])


def test_tasks_that_run_code_outside_the_sandbox_are_refused(data):
    with pytest.raises(InputError, match="outside any sandbox"):
        open_task("humaneval_plus", TaskOptions(data)).identity()


def own_task(folder, count=6, name="colours", extra="", metric="acc"):
    folder.mkdir(exist_ok=True)
    rows = [{"question": f"Colour {i}?", "options": ["red", "blue", "green"], "gold": i % 3} for i in range(count)]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / f"{name}.yaml").write_text(f"""
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder / name}.jsonl}}, cache_dir: {folder / "cache"}}}
test_split: test
output_type: multiple_choice
doc_to_text: "Q: {{{{question}}}}"
doc_to_choice: options
doc_to_target: gold
metric_list: [{{metric: acc_norm}}, {{metric: {metric}}}]
{extra}
""")
    return str(folder / f"{name}.yaml")


def test_a_users_task_file(data, predictor, tmp_path, monkeypatch):
    task = open_task(own_task(tmp_path, extra="num_fewshot: 5"), TaskOptions(data))
    believing(monkeypatch, lambda context, answer: -float(answer != " red" or context.count(context[-9:]) > 1))
    outcome = score(task, predictor)["colours"]
    assert [item.score for item in outcome.items] == [1, 0, 0, 1, 0, 0]
    assert (task.name, outcome.metric, outcome.chance, outcome.shots) == ("colours", "acc", pytest.approx(1 / 3), 5)
    assert task.texts() == [f"Colour {i}?" for i in range(6)]


def test_a_task_whose_labels_are_skewed_counts_the_commonest_as_a_guess(data, predictor, tmp_path):
    path, rows = own_task(tmp_path, count=30), tmp_path / "colours.jsonl"
    rows.write_text(rows.read_text().replace('"gold": 2', '"gold": 1'))
    assert score(open_task(path, TaskOptions(data)), predictor)["colours"].chance == pytest.approx(2 / 3)


def test_a_task_files_identity_is_its_content(data, tmp_path):
    def identity(path):
        return open_task(path, TaskOptions(data)).identity()

    first = own_task(tmp_path / "a")
    before = identity(first)
    assert before == identity(own_task(tmp_path / "b")) != identity(own_task(tmp_path / "c", metric="acc_bytes"))
    rows = tmp_path / "a" / "colours.jsonl"
    rows.write_text(rows.read_text().replace('"gold": 2', '"gold": 0'))
    assert identity(first) != before

    custom = own_task(tmp_path / "d", extra="process_results: !function rule.grade")
    identities = set()
    for value in ("0.0", "1.00"):
        (tmp_path / "d" / "rule.py").write_text(f"def grade(doc, results):\n    return {{'acc': {value}}}\n")
        identities.add(identity(custom))
    assert len(identities) == 2


@pytest.mark.parametrize(("by_size", "expected"), [(True, 2 / 4), (False, (1 + 1 / 3) / 2)])
def test_a_users_group_is_averaged_as_it_asks(by_size, expected, data, predictor, tmp_path, monkeypatch):
    own_task(tmp_path, 1, "few"), own_task(tmp_path, 3, "many")
    rule = f"aggregate_metric_list: [{{metric: acc, weight_by_size: {by_size}}}]"
    (tmp_path / "both.yaml").write_text(f"group: both\ntask: [few, many]\n{rule}\n")
    believing(monkeypatch, lambda _, answer: -float(answer != " red"))
    outcome = score(open_task(str(tmp_path / "both.yaml"), TaskOptions(data)), predictor)["both"]
    assert outcome.score == pytest.approx(expected)
    assert [item.index for item in outcome.items] == [0, 1, 2, 3]


def test_faults_in_a_task_file_are_input_errors(data, tmp_path):
    options = TaskOptions(data)
    with pytest.raises(InputError, match="no task file"):
        open_task(str(tmp_path / "absent.yaml"), options)
    (tmp_path / "broken.yaml").write_text("task: [")
    with pytest.raises(InputError, match=r"broken\.yaml, line 1: .* Correct the YAML"):
        open_task(str(tmp_path / "broken.yaml"), options)
    with pytest.raises(InputError, match="Rename it"):
        open_task(own_task(tmp_path, name="piqa"), options)
    with pytest.raises(InputError, match="can't build"):
        open_task(own_task(tmp_path, extra="surprise: 1"), options).identity()
    path = own_task(tmp_path)
    (tmp_path / "colours.jsonl").unlink()
    with pytest.raises(InputError, match="data_files"):
        open_task(path, options).identity()


@pytest.fixture
def paragraphs(monkeypatch):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(3, 7))) for _ in range(60)]
    made = [" ".join(rng.choices(words, [1 / (i + 1) for i in range(60)], k=16)) for _ in range(80)]
    monkeypatch.setattr("bench.tasks.cloze.paragraphs", lambda text, split: {"tasks": made}[split])
    return made


@pytest.mark.parametrize("name", CUT_TASKS)
def test_offline_tasks_are_won_by_context_alone(name, paragraphs, data, predictor, monkeypatch):
    task = open_task(name, TaskOptions(data))
    assert len(clozes(paragraphs, CUT_TASKS[name])) == len(task.texts()) > 50
    for blind in (lambda _, a: -len(a), lambda _, a: -1 / " ".join(paragraphs).count(a), lambda *_: -1.0):
        believing(monkeypatch, blind)
        outcome = score(task, predictor)[name]
        assert outcome.score == pytest.approx(outcome.chance) == 0.25
    believing(monkeypatch, lambda c, a: -float(not any(f"{p} ".startswith(f"{c}{a} ") for p in paragraphs)))
    assert score(task, predictor)[name].score == 1


def test_an_offline_tasks_identity_follows_its_text(paragraphs, data, predictor):
    task = open_task("nightly_next_word", TaskOptions(data, 5))
    before = task.identity()
    assert score(task, predictor)[task.name].n == 5
    del paragraphs[:9]
    assert open_task(task.name, TaskOptions(data, 5)).identity() != before


def eval_data(folder, data, rows, **options):
    (folder / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return open_eval_data(folder / "own.jsonl", TaskOptions(data, **options))


LABELLED = [
    {"prompt": f"Ticket {i}{' urgent' * (i % 5 == 0)}", "answer": "low" if i % 5 else "high"} for i in range(20)
]
FREE_FORM = [{"prompt": f"Describe the {thing}.", "answer": f"It is a {thing}."} for thing in made_up.THINGS]
PLAIN = [{"text": f"First the {thing} came in, and a little later on the {thing} left."} for thing in made_up.THINGS]


@pytest.mark.parametrize("rows", [LABELLED, FREE_FORM, PLAIN])
def test_eval_data_is_at_chance_without_reading_and_won_with_it(rows, data, predictor, tmp_path, monkeypatch):
    task = eval_data(tmp_path, data, rows)
    believing(monkeypatch, lambda context, answer: -len(answer) - len(context))
    outcome = score(task, predictor)["eval-data"]
    assert (outcome.score, outcome.chance, outcome.n) == (0.5, 0.5, len(rows))
    cues = [("urgent", "high"), *zip(made_up.THINGS, made_up.THINGS, strict=True)]
    believing(monkeypatch, lambda c, a: -9.0 * len(a) + any(cue in c and word in a for cue, word in cues))
    assert score(task, predictor)["eval-data"].score == 1


def test_eval_data_under_a_limit_and_a_chat_template(data, predictor, tmp_path, monkeypatch):
    every = score(eval_data(tmp_path, data, FREE_FORM), predictor)["eval-data"]
    few = score(eval_data(tmp_path, data, FREE_FORM, limit=4), predictor)["eval-data"]
    assert few.items == [every.items[i] for i in sample_indices(12, 4)]
    seen = set()
    believing(monkeypatch, lambda context, answer: seen.add(context + answer) or -1.0)
    score(eval_data(tmp_path, data, FREE_FORM, chat=True), predictor)
    assert "[user] Describe the fox.\n[assistant] It is a fox." in seen
    variants = [(FREE_FORM, {}), (FREE_FORM[1:], {}), (FREE_FORM, {"limit": 4}), (FREE_FORM, {"chat": True})]
    assert len({eval_data(tmp_path, data, rows, **options).identity() for rows, options in variants}) == 4


def test_eval_data_with_one_answer_is_refused(data, tmp_path):
    with pytest.raises(InputError, match="two rows that differ"):
        eval_data(tmp_path, data, [{"prompt": f"Ticket {i}", "answer": "low"} for i in range(3)]).identity()
