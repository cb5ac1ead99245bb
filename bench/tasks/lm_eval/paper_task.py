"""Scores the papers' built-in benchmarks, using lm-eval's definitions with the rows in the data folder."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING

from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.data.folder import DataRow
from bench.tasks.lm_eval.papers import Benchmark
from bench.tasks.options import TaskOptions
from bench.tasks.sampling import sample_indices
from bench.tasks.task import Advance, Outcome

if TYPE_CHECKING:
    from bench.models.inference.predictor import Predictor
    from bench.tasks.lm_eval.questions import Question, Subtask

VERSION = 1
"""Raise this when a change to the prompts or the scoring of lm-eval tasks could move a score."""


class BuiltinTask:
    """One of `BENCHMARKS`, or one subtask of it such as `mmlu_anatomy`."""

    def __init__(self, name: str, benchmark: Benchmark, subtask: str | None, options: TaskOptions) -> None:
        self.name, self.benchmark, self.subtask, self.options = name, benchmark, subtask, options
        self._dataset = f"eval/{benchmark.dataset}"

    def identity(self) -> str:
        benchmark, options = self.benchmark, self.options
        data = [options.data.digest(*need) for need in benchmark.needs()]
        # A limit that leaves nothing out is no limit.
        limit = options.limit if (options.limit or 0) < options.data.count(self._dataset, benchmark.split) else None
        definition = [VERSION, version("lm_eval"), self.name, benchmark.metric, benchmark.shots]
        return digest(definition, data, limit, options.chat)

    def asked(self) -> list[str]:
        from bench.tasks.lm_eval.grading import prompts_digest
        from bench.tasks.lm_eval.questions import ask

        prompts, key = prompts_digest(ask(self.subtasks, None)), self.benchmark.key
        keys = [key(row) for row in self._sample[0].values()] if key else []
        return [digest(row, prompts, metric, *keys) for row, metric in self.benchmark.rows(self.name).items()]

    def texts(self) -> list[str]:
        return [row[self.benchmark.question] for row in self._sample[0].values()]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        from bench.tasks.lm_eval.answers import answer
        from bench.tasks.lm_eval.questions import ask

        questions = ask(self.subtasks, predictor.codec if self.options.chat else None)
        answer(predictor, questions, advance)
        return self.outcomes(questions)

    def outcomes(self, questions: list[Question]) -> dict[str, Outcome]:
        """Grade questions that a model has answered, and return the `Outcome` of each of the task's rows."""
        from bench.tasks.lm_eval.grading import grade

        benchmark, options = self.benchmark, self.options
        facts: dict[str, object] = {
            "domain": benchmark.domain,
            "partial_source": options.data.partial(self._dataset, benchmark.split),
        }
        if self.name == "boolq":
            facts["chance"] = self._majority_score()
        rows = benchmark.rows(self.name).items()
        return {row: grade(questions, metric, self._sample[1]).model_copy(update=facts) for row, metric in rows}

    def _majority_score(self) -> float:
        """Return the accuracy, on the sampled items, of always answering with the split's commonest label."""
        commonest = Counter(row["label"] for row in self._read(self.benchmark.split)).most_common(1)[0][0]
        sample = self._sample[0].values()
        return sum(row["label"] == commonest for row in sample) / len(sample)

    def _read(self, split: str) -> list[DataRow]:
        benchmark = self.benchmark
        rows = self.options.data.rows(self._dataset, split)
        for column in filter(None, [benchmark.question, benchmark.subtask_column]):
            if not all(column in row for row in rows):
                raise InputError(
                    f"{self._dataset}/{split}.jsonl.gz has rows without {column!r}. "
                    "Delete it and run `bench data --download`."
                )
        if self.subtask and benchmark.subtask_column:
            return [row for row in rows if row[benchmark.subtask_column] == self.subtask]
        return rows

    @cached_property
    def _sample(self) -> tuple[dict[int, DataRow], int]:
        """The rows to score, by their index, and the number of rows that they were sampled from."""
        rows = self._read(self.benchmark.split)
        answerable_only = self.benchmark.metric == "HasAns"
        eligible = [i for i, row in enumerate(rows) if not answerable_only or row["answers"]["text"]]
        if not eligible:
            raise InputError(
                f"{self._dataset}/{self.benchmark.split}.jsonl.gz holds no items of {self.name}. "
                "Delete it and run `bench data --download`."
            )
        chosen = [eligible[i] for i in sample_indices(len(eligible), self.options.limit)]
        return {i: rows[i] for i in chosen}, len(eligible)

    @cached_property
    def subtasks(self) -> list[Subtask]:
        """One lm-eval task for each subject in the sample, with its items and their few-shot examples."""
        from bench.tasks.lm_eval.definitions import build_task
        from bench.tasks.lm_eval.questions import Subtask

        benchmark, (sample, _) = self.benchmark, self._sample

        def subtask_of(row: DataRow) -> str | None:
            return row[benchmark.subtask_column] if benchmark.subtask_column else None

        # lm-eval draws shots from one stream, item after item, so few-shot tasks need the unsampled rows too.
        rows = dict(enumerate(self._read(benchmark.split))) if benchmark.shots else sample
        pool = self._read(benchmark.shot_split) if benchmark.shot_split else []
        subtasks = []
        for subtask in dict.fromkeys(map(subtask_of, sample.values())):
            own = [i for i, row in rows.items() if subtask_of(row) == subtask]
            task = build_task(
                benchmark, subtask, [rows[i] for i in own], [row for row in pool if subtask_of(row) == subtask]
            )
            subtasks.append(Subtask(task, {position: i for position, i in enumerate(own) if i in sample}))
        return subtasks
