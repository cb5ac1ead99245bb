"""Scores HumanEval and MBPP as bigcode-evaluation-harness does. Importing this module doesn't import torch."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bench.common.errors import InputError, unknown_name
from bench.common.files import atomic_write
from bench.common.hashing import digest
from bench.data.folder import DataFolder, DataRow
from bench.tasks.code.sandbox import Sandbox, open_sandbox
from bench.tasks.sampling import sample_indices
from bench.tasks.task import Advance, Item, Outcome

if TYPE_CHECKING:
    from bench.models.inference.predictor import Predictor

VERSION = 1
"""Increase this with any change to generation or judging that could change whether a program passes."""
MAX_TOKENS = 512
"""The most tokens in a prompt and its completion together. It is bigcode's default."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CodeOptions:
    unsandboxed: bool = False
    """Whether to run generated programs without a sandbox if bubblewrap doesn't work (`--unsafe-no-sandbox`)."""
    judge: Literal["builtin", "bigcode"] = "builtin"
    """Which implementation runs the programs against their tests (`--code-judge`)."""
    generations: Path | None = None
    """A folder to save the generations in. It has no bearing on the score."""


@dataclass(frozen=True)
class Problem:
    question: str
    prompt: str
    tests: str


def _humaneval(row: DataRow) -> Problem:
    return Problem(row["prompt"], row["prompt"].strip(), f"\n{row['test']}\ncheck({row['entry_point']})")


def _mbpp(row: DataRow) -> Problem:
    # Like bigcode, this leaves out the row's test_setup_code.
    tests = row["test_list"]
    return Problem(row["text"], "\n".join(['"""', row["text"], tests[0], '"""', ""]), "\n".join(tests))


PROBLEMS: Mapping[str, Callable[[DataRow], Problem]] = {"humaneval": _humaneval, "mbpp": _mbpp}
STOPS = {
    "humaneval": ("\nclass", "\ndef", "\n#", "\n@", "\nprint", "\nif", "\n```", "<file_sep>"),
    "mbpp": ("\nclass", "\nassert", '\n"""', "\nprint", "\nif", "\n<|/", "\n```"),
}


class CodeTask:
    """Scores pass@1 with one greedy completion per problem. No chat template is applied, since the prompts are code."""

    def __init__(self, name: str, data: DataFolder, limit: int | None, options: CodeOptions) -> None:
        if name not in PROBLEMS:
            raise unknown_name("code task", name, PROBLEMS)
        if options.judge not in ("builtin", "bigcode"):
            raise unknown_name("code judge", options.judge, ("builtin", "bigcode"))
        self.name, self.data, self.limit, self.options = name, data, limit, options
        self._source = (f"eval/{name}", "test")

    def identity(self) -> str:
        judge = self._sandbox.judge
        return digest(self.name, VERSION, judge, self.data.digest(*self._source), list(self.problems), self._prompts())

    def texts(self) -> list[str]:
        return [problem.question for problem in self.problems.values()]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        self._sandbox.check()
        n = len(self.problems)
        generations = self.generate(predictor, lambda done, _: advance(done, 2 * n))
        if self.options.generations is not None:
            self._save(self.options.generations, generations)
        verdicts = self.judge(generations, lambda done, _: advance(n + done, 2 * n))
        outcome = Outcome(
            score=sum(verdicts) / n,
            n=n,
            total=self.data.count(*self._source),
            chance=0.0,
            metric="pass@1",
            domain="code",
            partial_source=self.data.partial(*self._source),
            prompts=self._prompts(),
            items=[Item(index=i, score=float(passed)) for i, passed in zip(self.problems, verdicts, strict=True)],
        )
        return {self.name: outcome}

    @cached_property
    def problems(self) -> dict[int, Problem]:
        """The problems that are scored, by their row in the split."""
        rows = self.data.rows(*self._source)
        try:
            return {index: PROBLEMS[self.name](rows[index]) for index in sample_indices(len(rows), self.limit)}
        except (LookupError, AttributeError, TypeError) as error:
            raise InputError(
                f"{self.data.path(*self._source)} doesn't have {self.name}'s columns ({error!r}). "
                "Delete it and run `bench data --download`."
            ) from error

    def generate(self, predictor: Predictor, advance: Advance) -> list[str]:
        """Generate a program for each problem: its prompt followed by the completion, cut at the first stop word."""
        tokenizer = predictor.codec.tokenizer
        stops = [*STOPS[self.name], *filter(None, [tokenizer.eos_token])]
        texts = [problem.prompt for problem in self.problems.values()]
        prompts = [predictor.codec.encode(text) for text in texts]

        def decode(ids: list[int]) -> str:
            # Tidying spaces would change the code, and a stop word can be a special token.
            return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

        # Decoded alone, a completion would lose a space of its indentation under SentencePiece.
        completions = [
            decode(prompt + new)[len(decode(prompt)) :]
            for prompt, new in zip(prompts, _continue(predictor, prompts, stops, advance), strict=True)
        ]
        return [text + until_stop(completion, stops) for text, completion in zip(texts, completions, strict=True)]

    def judge(self, generations: Sequence[str], advance: Advance) -> list[bool]:
        """Run each generated program against its tests in the sandbox, and return which ones pass."""
        programs = [f"{code}\n{p.tests}" for code, p in zip(generations, self.problems.values(), strict=True)]
        verdicts = []
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            for passed in pool.map(self._sandbox.passes, programs):
                verdicts.append(passed)
                advance(len(verdicts), len(programs))
        # Check again, since a sandbox that broke meanwhile (as when Python is upgraded) would fail correct programs.
        self._sandbox.check()
        return verdicts

    @cached_property
    def _sandbox(self) -> Sandbox:
        return open_sandbox(self.options.judge, self.options.unsandboxed)

    def _prompts(self) -> str:
        return digest([(problem.prompt, problem.tests) for problem in self.problems.values()])

    def _save(self, folder: Path, generations: Sequence[str]) -> None:
        nested, indices = [[code] for code in generations], list(self.problems)
        stem = f"{self.name}-{digest(nested, indices)}"
        for name, content in {f"{stem}.indices.json": indices, f"{stem}.json": nested}.items():
            try:
                with atomic_write(folder / name) as temporary:
                    temporary.write_text(json.dumps(content), encoding="utf-8")
            except OSError as error:
                log.warning("%s can't be written (%s). The scores don't need it.", folder / name, error.strerror)


def until_stop(completion: str, stops: Sequence[str]) -> str:
    return min((completion.partition(stop)[0] for stop in stops), key=len)


def _continue(predictor: Predictor, prompts: list[list[int]], stops: list[str], advance: Advance) -> list[list[int]]:
    """Generate each prompt's new tokens, up to `MAX_TOKENS` including the prompt. A longer prompt gets none."""
    from bench.models.inference.generation import context_window, generate

    window = context_window(predictor)
    room = [min(MAX_TOKENS, window) - len(prompt) for prompt in prompts]
    # Prompts of similar length share a call and its limit, so some overshoot. They must still fit the context.
    spread = min(64, max(window - MAX_TOKENS, 1))
    new: list[list[int]] = [[] for _ in prompts]
    pending = sorted((i for i in range(len(prompts)) if room[i] > 0), key=room.__getitem__)
    finished = len(prompts) - len(pending)

    def step(done: int, _: int) -> None:
        advance(finished + done, len(prompts))

    for _, alike in groupby(pending, key=lambda i: room[i] // spread):
        group = list(alike)
        outputs = generate(predictor, [prompts[i] for i in group], room[group[-1]], stop=stops, advance=step)
        for i, tokens in zip(group, outputs, strict=True):
            new[i] = tokens[: room[i]]
        finished += len(group)
    return new
