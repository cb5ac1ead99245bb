"""Logs one cell's record as one W&B run."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench.api.budget import Budget
from bench.common.hashing import digest
from bench.ranking.notes import caveats
from bench.records.schema import COPY, CurvePoint, Record
from bench.records.seal import record_json
from bench.records.tracks import BROKEN, figure_of, track_of
from bench.report import formats
from bench.report.wandb.destination import UPLOAD_SECONDS, Destination

JOB, ARTIFACT, FILE, KEY = "cell", "record", "record.json", "record_key"
_SCORE_COLUMNS = ["victim", "deployed", "replica", "base", "chance", "ratio", "n", "above_chance", "domain"]
_CONFIG = {"id", "group", "model", "base", "profile", "seed", "dtype", "budget", "suite", "defense", "attack"}


def record_key(record: Record) -> str:
    """Return a hash that identifies a record's result, so that the same result isn't logged twice."""
    return digest(record.id, record.code, record.status)


def offline_receipt(destination: Destination, record: Record) -> Path:
    """Return the path of the file that marks a record as logged offline. Online, the server is asked instead."""
    return destination.folder / "wandb" / "logged" / digest(destination.entity, destination.project, record_key(record))


def start_cell(destination: Destination, labels: tuple[str, str], budget: Budget, seed: int, matrix: str | None) -> Any:
    """Start a cell's W&B run. Its name and its group both say its budget, so that a ladder's rungs stay apart."""
    caps = formats.budget(budget)
    return destination.start(JOB, " / ".join([*labels, caps, f"seed {seed}"]), caps, {"matrix": matrix})


def log_point(run: Any, point: CurvePoint) -> None:
    run.log({f"train/{key}": value for key, value in point.model_dump().items()}, step=point.step)


def finish_cell(destination: Destination, run: Any, record: Record) -> None:
    """Log the record to its W&B run, and finish the run."""
    failed = True
    try:
        _log_record(destination, run, record)
        failed = record.status == "failed"
    finally:
        run.finish(exit_code=int(failed))
    if destination.mode == "offline":
        receipt = offline_receipt(destination, record)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def tag(run: Any, findings: Iterable[tuple[str, str | None]]) -> None:
    """Tag a W&B run with the track and the verdict of each (track, verdict) pair. A verdict may be None."""
    tags = {
        f"{kind}:{name}" for both in findings for kind, name in zip(("track", "verdict"), both, strict=True) if name
    }
    run.tags = (*(run.tags or ()), *sorted(tags))


def _log_record(destination: Destination, run: Any, record: Record) -> None:
    """Log a record's config, scores and summary to the run, and attach its JSON as an artifact."""
    import wandb

    run.config.update(record.model_dump(mode="json", include=_CONFIG))
    rows = [[task, *(getattr(score, column) for column in _SCORE_COLUMNS)] for task, score in record.scores.items()]
    if rows:
        run.log({"scores": wandb.Table(columns=["task", *_SCORE_COLUMNS], data=rows)})
    artifact = wandb.Artifact(f"record-{record.id}", type=ARTIFACT)
    with artifact.new_file(FILE, encoding="utf-8") as file:
        file.write(record_json(record))
    queued = run.log_artifact(artifact)
    if destination.mode == "online":
        queued.wait(UPLOAD_SECONDS)  # Nothing else raises if the server refuses it.
    run.summary.update(
        {
            **record.model_dump(include={"status", "reason", "warnings"}),
            "caveats": caveats([record]),
            **record.metrics,
            **{f"{name}_low": low for name, (low, _) in record.intervals.items()},
            **{f"{name}_high": high for name, (_, high) in record.intervals.items()},
            **{f"ratio/{task}": score.ratio for task, score in record.scores.items()},
            **{f"domain/{domain}": ratio for domain, ratio in record.domains.items()},
            **{f"cost/{name}": value for name, value in record.cost.model_dump().items()},
            "cost/flops_per_second": record.cost.flops / record.cost.seconds if record.cost.seconds else None,
            **{f"price/{name}": value for name, value in record.price.items()},
        }
    )
    if record.attack.game == COPY:  # One cell can break a defense. Any other verdict takes a whole leaderboard.
        track, verdict = track_of(record).name, "broken" if (figure_of(record) or 0) >= BROKEN else None
        run.summary.update({"track": track, "verdict": verdict})
        tag(run, [(track, verdict)])
    run.config.update({KEY: record_key(record)})  # Setting it last makes an interrupted upload run again.
