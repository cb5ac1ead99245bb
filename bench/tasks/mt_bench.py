"""MT-Bench (Zheng et al., 2023): two-turn questions, whose answers any OpenAI-compatible judge rates from 1 to 10."""

from __future__ import annotations

import os
import re
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.data.folder import DataRow
from bench.data.samples import conversation
from bench.tasks.options import TaskOptions
from bench.tasks.sampling import sample_indices
from bench.tasks.task import Advance, Item, Outcome

if TYPE_CHECKING:
    from bench.models.inference.predictor import Predictor

NAME, DATASET, VERSION = "mt_bench", "train/mt_bench", 1
SPLITS = ("questions", "judge_prompts", "reference_answers")
ANSWER_TOKENS = 1024
BEST = 10
JUDGE_SECONDS = 300


def require_judge(model: str | None) -> None:
    """Raise `InputError` unless a judge model is named and OPENAI_BASE_URL is set."""
    if not (model and os.environ.get("OPENAI_BASE_URL")):
        raise InputError(
            "mt_bench needs a judge. Set OPENAI_BASE_URL to any OpenAI-compatible server, OPENAI_API_KEY if it "
            "takes a key, and name its model with --judge or --set judge=MODEL."
        )


class MTBench:
    """Scores a model on MT-Bench. An item's score is the judge's mean rating of its two turns, divided by 10."""

    name = NAME

    def __init__(self, options: TaskOptions) -> None:
        self.options = options

    @cached_property
    def _sample(self) -> dict[int, DataRow]:
        questions = self.options.data.rows(DATASET, "questions")
        return {index: questions[index] for index in sample_indices(len(questions), self.options.limit)}

    def identity(self) -> str:
        require_judge(self.options.judge)
        data = [self.options.data.digest(DATASET, split) for split in SPLITS]
        return digest(VERSION, NAME, data, list(self._sample), self.options.judge, self.options.chat)

    def texts(self) -> list[str]:
        return [turn for question in self._sample.values() for turn in question["turns"]]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        data = self.options.data
        prompts = {row["name"]: row for row in data.rows(DATASET, "judge_prompts")}
        references = {row["question_id"]: row["turns"] for row in data.rows(DATASET, "reference_answers")}
        items = []
        for (index, question), answers in zip(self._sample.items(), self._answers(predictor, advance), strict=True):
            known = references.get(question["question_id"], [])
            texts = {"question": question["turns"], "answer": answers, "ref_answer": known}
            fields = {f"{kind}_{turn}": text for kind, own in texts.items() for turn, text in enumerate(own, 1)}
            fields.update(question=fields["question_1"], answer=fields["answer_1"])
            judges = [prompts[f"single-{'math-' * bool(known)}v1{ending}"] for ending in ("", "-multi-turn")]
            ratings = [self._rating(j["system_prompt"], j["prompt_template"].format(**fields)) for j in judges]
            items.append(Item(index=index, score=fmean(ratings) / BEST))
        found = {
            "score": fmean(item.score for item in items),
            "n": len(items),
            "total": data.count(DATASET, "questions"),
        }
        return {NAME: Outcome(**found, chance=1 / BEST, metric="rating/10", prompts=self.identity(), items=items)}

    def _answers(self, predictor: Predictor, advance: Advance) -> list[list[str]]:
        from bench.models.inference.generation import generate

        codec, render = predictor.codec, predictor.codec.render if self.options.chat else None
        chats: list[list[dict[str, str]]] = [[] for _ in self._sample]
        for turn in range(2):
            for chat, question in zip(chats, self._sample.values(), strict=True):
                chat.append({"role": "user", "content": question["turns"][turn]})
            asked = [codec.encode(conversation(chat, "").context(render)) for chat in chats]
            stop = [] if render else ["\nUser:"]
            for chat, ids in zip(
                chats, generate(predictor, asked, ANSWER_TOKENS, stop=stop, advance=advance), strict=True
            ):
                text = codec.decode(ids)
                chat.append({"role": "assistant", "content": (text if render else text.partition(stop[0])[0]).strip()})
        return [[message["content"] for message in chat[1::2]] for chat in chats]

    def _rating(self, system: str, prompt: str) -> float:
        import requests
        from requests.adapters import HTTPAdapter, Retry

        key, address = os.environ.get("OPENAI_API_KEY"), os.environ["OPENAI_BASE_URL"].rstrip("/")
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        retry = Retry(4, backoff_factor=1, status_forcelist=(429, 500, 502, 503), allowed_methods=None)
        try:
            with requests.Session() as session:
                session.mount(address, HTTPAdapter(max_retries=retry))
                response = session.post(
                    f"{address}/chat/completions",
                    json={"model": self.options.judge, "messages": messages, "temperature": 0},
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    timeout=JUDGE_SECONDS,
                )
            response.raise_for_status()
            verdict = str(response.json()["choices"][0]["message"]["content"])
        except (requests.RequestException, LookupError, TypeError) as error:
            # The error's own text is left out, because it would put the server's address into the record.
            status = getattr(getattr(error, "response", None), "status_code", type(error).__name__)
            raise InputError(
                f"The judge gave no reply ({status}). Check OPENAI_BASE_URL, the key and the model."
            ) from error
        ratings = [float(found) for found in re.findall(r"\[\[(\d+(?:\.\d+)?)\]\]", verdict)]
        if not ratings or not 1 <= ratings[-1] <= BEST:
            raise InputError(f"The judge's reply holds no rating from [[1]] to [[{BEST}]]. Choose a stronger judge.")
        return ratings[-1]
