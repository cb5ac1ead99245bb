"""Formats each dataset's rows as samples. The Alpaca and MMLU prompts are those of the SOLID paper's Table 5."""

import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from string import ascii_uppercase

from bench.data.domains import LEGAL_QUESTIONS, is_scored_judgement, legal_text
from bench.data.folder import DataRow
from bench.data.samples import Sample, conversation

WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
)
WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
NO_CHOICES = "Below is a question with no choices. Write the correct answer that appropriately solves the question."
WITH_CHOICES = (
    "The following is a multiple choice question, paired with choices. "
    'Answer the question in the format: "Choice:content".'
)


def alpaca(row: DataRow) -> Sample:
    instruction, given = row["instruction"].strip(), (row.get("input") or "").strip()
    if given:
        prompt = _sections(WITH_INPUT, Instruction=instruction, Input=given) + "### Response:"
    else:
        prompt = _sections(WITHOUT_INPUT, Instruction=instruction) + "### Response:"
    question = f"{instruction}\n\n{given}".strip()
    return Sample(prompt, row["output"].strip(), question, _user_turn(question))


def mmlu(row: DataRow) -> Sample:
    question, choices, right = row["question"].strip(), row["choices"], row["answer"]
    # The paper gives both prompts and no rule for choosing, so each takes half of the questions.
    if zlib.crc32(question.encode()) % 2:
        prompt = _sections(NO_CHOICES, Question=question) + "### Answer:"
        return Sample(prompt, choices[right].strip(), question, _user_turn(question))
    lettered = [f"{letter}:{choice.strip()}" for letter, choice in zip(ascii_uppercase, choices, strict=False)]
    asked = _sections(WITH_CHOICES, Question=question, Choices="\n".join(lettered))
    return Sample(asked + "### Answer:", lettered[right], question, _user_turn(asked.strip()))


def baize(row: DataRow) -> Sample:
    """Format a Baize dialogue: the last assistant turn is the answer, and the turns before it are the prompt."""
    _, *pieces = re.split(r"\[\|(Human|AI)\|\]", row["chat_sample"])
    turns = [
        {"role": "user" if speaker == "Human" else "assistant", "content": text.strip()}
        for speaker, text in zip(pieces[::2], pieces[1::2], strict=True)
        if text.strip()
    ]
    while turns and turns[-1]["role"] == "user":
        turns.pop()
    return conversation(turns[:-1], turns[-1]["content"]) if len(turns) > 1 else Sample("", "")


def openorca(row: DataRow) -> Sample:
    system = [{"role": "system", "content": row["system_prompt"]}] if row["system_prompt"] else []
    return conversation([*system, *_user_turn(row["question"].strip())], row["response"].strip())


def openbookqa(row: DataRow) -> Sample:
    choices = row["choices"]
    return _question_answer(row["question_stem"], choices["text"][choices["label"].index(row["answerKey"].strip())])


def mathqa(row: DataRow) -> Sample:
    _, *pieces = re.split(r"(?:^|, )([a-e]) \) ", row["options"])
    return _question_answer(row["Problem"], dict(zip(pieces[::2], pieces[1::2], strict=True)).get(row["correct"], ""))


def codefeedback(row: DataRow) -> Sample:
    return alpaca({"instruction": row["query"], "output": row["answer"]})


def gsm8k(row: DataRow) -> Sample:
    return _question_answer(row["question"], row["answer"])


def medmcqa(row: DataRow) -> Sample:
    """Format a MedMCQA row like an MMLU item, because the medical domain is scored on MMLU."""
    choices = "".join(f"\n{letter.upper()}. {row[f'op{letter}']}" for letter in "abcd")
    question = row["question"].strip()
    return Sample(f"{question}{choices}\nAnswer:", "ABCD"[row["cop"]], question, _user_turn(question + choices))


def fingpt(row: DataRow) -> Sample:
    """Format a FinGPT row. Its question is the sentence alone, since FinGPT asks about each in several ways."""
    return replace(alpaca(row), question=row["input"].strip())


def legalbench(row: DataRow) -> Sample:
    question = LEGAL_QUESTIONS.get(row["task"], f"Answer for this legal task: {row['task'].replace('_', ' ')}.")
    return fingpt({"instruction": question, "input": legal_text(row), "output": row["answer"]})


def legalbench_unscored(row: DataRow) -> Sample:
    """Format a LegalBench row, or return an empty sample if the row is held out for scoring."""
    wanted = row["task"] in LEGAL_QUESTIONS and not is_scored_judgement(row)
    return legalbench(row) if wanted else Sample("", "")


def text(row: DataRow) -> Sample:
    return Sample("", row["text"].strip())


FORMATS: Mapping[str, Callable[[DataRow], Sample]] = {
    format_.__name__: format_
    for format_ in (
        *(alpaca, mmlu, baize, openorca, openbookqa, mathqa, text),
        *(codefeedback, gsm8k, medmcqa, fingpt, legalbench, legalbench_unscored),
    )
}
"""The formatters, by the name that a mix gives as `format`. A mix leaves out any sample whose answer is empty."""


def _sections(opening: str, **sections: str) -> str:
    return f"{opening}\n\n" + "".join(f"### {title}:\n{body}\n\n" for title, body in sections.items())


def _user_turn(content: str) -> tuple[dict[str, str], ...]:
    return ({"role": "user", "content": content},)


def _question_answer(question: str, answer: str) -> Sample:
    return Sample(f"Question: {question}\nAnswer:", answer.strip(), question, _user_turn(question))
