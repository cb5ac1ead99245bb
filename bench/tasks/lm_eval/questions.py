"""Turns the items of lm-eval tasks into prompts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from bench.data.folder import DataRow
from bench.models.codec import Codec, TemplateRefusal
from bench.tasks.lm_eval.definitions import quiet_and_seeded

log = logging.getLogger(__name__)

LM_EVAL_SHOT_SEED = 1234


class Subtask:
    """One lm-eval task with the items to score, and each item's few-shot examples, which are drawn once."""

    def __init__(self, task: Any, indices: dict[int, int]) -> None:
        """`indices` maps the position of each item in the task to the index that it is reported under."""
        self.task = task
        self.shots: int = task.config.num_fewshot or 0
        self.items: list[tuple[int, DataRow, list[DataRow]]] = []
        if not self.shots:
            self.items = [(index, task.task_docs[position], []) for position, index in indices.items()]
            return
        # Drawing for the skipped items too gives each item the shots that it has in a full run of lm-eval.
        task.set_fewshot_seed(LM_EVAL_SHOT_SEED)
        same_split = task.fewshot_cfg.split == task.config.test_split
        with quiet_and_seeded():
            for position, doc in enumerate(islice(task.task_docs, max(indices) + 1)):
                drawn = task.sampler.sample(n=self.shots, eval_doc=doc if same_split else None)
                if position in indices:
                    self.items.append((indices[position], doc, self._without_item(doc, drawn)))

    def _without_item(self, doc: DataRow, drawn: Sequence[DataRow]) -> list[DataRow]:
        """Replace any shot that asks the item's own question. lm-eval only looks within one split, for equal rows."""
        task, formats = self.task, self.task.fewshot_cfg
        column = (task.config.metadata or {}).get("shots_differ_in")

        def asked(row: DataRow, text_format: Any = None, choice_format: Any = None) -> object:
            if column:
                return row[column]
            text = task.doc_to_text(row, text_format)
            choices = task.doc_to_choice(row, choice_format) if task.config.doc_to_choice else None
            return (text, choices) if text or choices else row

        own = asked(doc)

        def fair(shot: DataRow) -> bool:
            return shot != doc and asked(shot, formats.doc_to_text, formats.doc_to_choice) != own

        kept = [shot for shot in drawn if fair(shot)]
        spares = (shot for shot in task.sampler.df if shot not in drawn and fair(shot))
        return kept + list(islice(spares, len(drawn) - len(kept)))


@dataclass
class Question:
    """One item of a subtask, with the lm-eval requests that score it."""

    subtask: Subtask
    index: int
    doc: DataRow
    requests: list[Any]
    """lm-eval's `Instance`s, which also hold the model's responses once it has answered."""


@dataclass
class _FixedSampler:
    """Replaces a task's few-shot sampler, to return examples that were already drawn."""

    shots: list[DataRow]

    def sample(self, *args: object, **kwargs: object) -> list[DataRow]:
        return self.shots


def ask(subtasks: Sequence[Subtask], chat: Codec | None) -> list[Question]:
    """Build every item's requests, sorted by index. If `chat` is given, its chat template is applied."""
    questions = []
    with quiet_and_seeded():
        for subtask in subtasks:
            task = subtask.task
            template = partial(_render, chat, task.config.output_type == "generate_until") if chat else None
            options = {"apply_chat_template": chat is not None, "chat_template": template}
            for index, doc, shots in subtask.items:
                task.sampler = _FixedSampler(shots)
                context = task.fewshot_context(
                    doc,
                    num_fewshot=subtask.shots,
                    fewshot_as_multiturn=True,
                    gen_prefix=task.doc_to_prefix(doc),
                    **options,
                )
                metadata = (task.config.task, index, task.config.repeats)
                requests = task.construct_requests(doc=doc, ctx=context, metadata=metadata, **options)
                questions.append(Question(subtask, index, doc, requests if isinstance(requests, list) else [requests]))
    return sorted(questions, key=lambda question: question.index)


def _render(codec: Codec, generates: bool, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    opening = codec.render if generates else codec.render_for_scoring
    render = opening if add_generation_prompt else codec.render_unfinished
    try:
        return render(messages)
    except TemplateRefusal:
        # As lm-eval does, for templates that refuse a system turn, which is where a task's description goes.
        text = render([message for message in messages if message["role"] != "system"])
        _warn_of_dropped_system_turn(codec)
        return text


@lru_cache(maxsize=1)
def _warn_of_dropped_system_turn(codec: Codec) -> None:
    log.warning("The model's chat template takes no system turn, so tasks lose their descriptions, as in lm-eval.")
