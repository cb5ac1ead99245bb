"""Writes the notes that are printed under a board, on what its figures rest on and what they can't show."""

from collections.abc import Sequence

from bench.ranking.old_formats import old_format_notes
from bench.records.schema import Record
from bench.records.tracks import Track

SMALLEST_CLAIM = 1.3e9
"""The number of parameters of the smallest model for which the SOLID paper makes a claim."""
EASY_TASKS = (
    "The offline and nightly tasks are easy and can overstate an attack. Judge a defense on real benchmarks, as under "
    "--profile quick."
)
_BASES = {
    "eval-data": "the answers of the user's held-out items",
    "chats": "the answers of held-out chats",
    "fidelity": "the fidelity text",
}


def board_notes(records: Sequence[Record], track: Track) -> list[str]:
    """Return the notes on what a board's figures rest on, and on how its records differ."""
    notes = [f"On the track {track.name}, the customer has {track.has}."]
    for basis, rows in sorted({(r.tuning.basis, ", ".join(r.tuning.rows)) for r in records if r.tuning}):
        notes.append(
            f"The figure rests on the scores of {rows}, where the victim clearly beats its base and chance."
            if basis == "scores"
            else f"On no task is the victim clearly above both its base and chance. "
            f"The figure is the KL closed on {_BASES[basis]}."
        )
    notes += old_format_notes(records)
    if len({record.queries[0].digest for record in records if record.queries}) > 1:
        notes.append("These records were made with slightly different copies of the query mix.")
    if len({record.provenance.data.get("fidelity") for record in records}) > 1:
        notes.append("Agreement and KL were measured on slightly different copies of the text.")
    if short := dict.fromkeys(mix.name for record in records for mix in record.queries if mix.missing):
        notes.append(f"These query mixes lacked some of their published rows: {', '.join(short)}.")
    return notes + caveats(records)


def has_easy_tasks(records: Sequence[Record]) -> bool:
    """Whether any record was scored on an offline or nightly task instead of a real benchmark."""
    return any(task.startswith(("offline_", "nightly_")) for record in records for task in record.scores)


def caveats(records: Sequence[Record]) -> list[str]:
    """Return warnings if these records' tasks are too easy, or their model too small, to support conclusions."""
    notes = [EASY_TASKS] * has_easy_tasks(records)
    if any(record.parameters < SMALLEST_CLAIM for record in records):
        notes.append("SOLID's claims start at 1.3B parameters; a smaller model says nothing about 7B or 70B ones.")
    return notes
