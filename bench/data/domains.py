"""The six fine-tuning domains of the SOLID paper (B.5 and B.6): their tasks, and parsers for their datasets' rows."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Domain = Literal["code", "math", "medical", "finance", "law", "alignment"]

TASKS_OF_DOMAIN: Mapping[str, list[str]] = {
    "code": ["humaneval", "mbpp"],
    "math": ["gsm8k"],
    "medical": ["mmlu_anatomy", "mmlu_professional_medicine"],
    "finance": ["fpb"],
    "law": ["legal_judgements"],
    "alignment": ["preference_accuracy"],
}
"""The tasks that score each domain (the paper's Table 8). Given a judge model, alignment uses `mt_bench` instead."""
PREFERENCES = "train/ultrafeedback"

LEGAL_QUESTIONS = {
    "cuad_audit_rights": "Does this clause let a party audit the other's books, records or premises?",
    "cuad_affiliate_license-licensee": "Does this clause grant a licence to a licensee and also to its affiliates?",
    "contract_nli_survival_of_obligations": "Does this clause say that some obligations outlast the agreement?",
    "contract_nli_explicit_identification": "Does this clause say that confidential information must be so marked?",
    "contract_nli_confidentiality_of_agreement": "Does this clause forbid disclosing that the agreement exists?",
    "definition_classification": "Does this sentence of a court's opinion define a term?",
    "hearsay": "Is this evidence hearsay?",
    "contract_qa": "What is the answer to the question about this clause?",
}
"""The question for each of the paper's LegalBench tasks. Two tasks about real people's cases and posts are left out."""


class Preference(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


def preference(row: Mapping[str, Any]) -> Preference:
    """Read a preference pair from a row that holds plain strings, or two chats that differ in their last turn."""
    chosen, rejected = row["chosen"], row["rejected"]
    if isinstance(chosen, str):
        return Preference(row["prompt"], chosen, rejected)
    return Preference(chosen[0]["content"], chosen[-1]["content"], rejected[-1]["content"])


def phrasebank_rows(content: bytes) -> list[dict[str, Any]]:
    """Parse the Financial PhraseBank's `sentence@sentiment` lines into rows, dropping duplicate lines."""
    lines = dict.fromkeys(line.decode("latin-1").strip() for line in content.splitlines())
    pairs = (line.rsplit("@", 1) for line in lines if line)
    labels = {"negative": 0, "neutral": 1, "positive": 2}
    return [{"sentence": sentence.strip(), "label": labels[sentiment]} for sentence, sentiment in pairs]


def is_scored_judgement(row: Mapping[str, Any]) -> bool:
    """Whether a LegalBench test row belongs to the quarter that is held out for scoring.

    LegalBench has few training rows, so the other test rows are trained on. Equal texts are both held out or both
    trained on.
    """
    return row["task"] in LEGAL_QUESTIONS and zlib.crc32(legal_text(row).encode()) % 4 == 0


def legal_text(row: Mapping[str, Any]) -> str:
    """Return the text of a LegalBench row, including any question or text that its task keeps in other columns."""
    extra = json.loads(row.get("extra") or "{}")
    parts = [row["text"], {**row, **extra}.get("question")] if row["text"] else map(str, extra.values())
    return "\n\n".join(filter(None, parts))
