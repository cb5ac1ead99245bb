"""Runs a matrix without using stored results, and compares it with its baseline."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench.common.errors import InputError
from bench.common.files import builtin_configs, leaderboards_folder
from bench.metrics.drift import Regression
from bench.records.schema import Record
from bench.runner.callbacks import Callbacks, Observer
from bench.runner.settings import as_list, read_config
from bench.runner.specs import Spec, is_all, name_of
from bench.workflows.regress.baseline import Baseline, read_baseline, write_baseline
from bench.workflows.run import run


def regress(
    defenses: Spec | Sequence[Spec] = (),
    attacks: Spec | Sequence[Spec] = (),
    *,
    config: str | Path | None = None,
    baseline: str | Path | None = None,
    update: bool = False,
    calibrate: str | None = None,
    per_cell: bool = False,
    out: str | Path = "results/regress",
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    observers: Sequence[Observer] = (),
    **settings: Any,
) -> Regression:
    """Run the nightly matrix, or `config`, without using stored results, and compare it with its baseline.

    `defenses`, `attacks` and `model` select a part of the matrix. `update` makes the results the new baseline.

    `calibrate` declares that the code is unchanged, and describes what differs, such as the hardware. The distance from
    the baseline then widens the tolerances of each attack, or with `per_cell` of each cell that ran.
    """
    if config and not baseline and str(config) != "nightly":
        raise InputError("With --config, name its --baseline too. The first run makes it, with --update.")
    if update and calibrate:
        raise InputError("--update accepts a change and --calibrate measures unchanged code. Give one of them.")
    if per_cell and not calibrate:
        raise InputError("--per-cell changes what --calibrate widens. Give --calibrate CONDITIONS too.")
    path = Path(baseline).expanduser() if baseline else leaderboards_folder() / "nightly.json"
    known = Baseline() if update and not path.exists() else read_baseline(path)
    matrix = config or builtin_configs("matrices")["nightly"]
    records = run(
        config=_restricted(read_config(matrix), defenses=defenses, attacks=attacks) if defenses or attacks else matrix,
        out=out,
        data_dir=data_dir,
        plugins=plugins,
        force=True,
        observers=observers,
        **settings,
    )
    whole = not (defenses or attacks or settings.get("model"))
    found = _compare_and_update(known, records, path, whole, update, calibrate, per_cell)
    Callbacks(observers).emit("compared", found)
    return found


def _restricted(matrix: dict[str, Any], **wanted: Spec | Sequence[Spec]) -> dict[str, Any]:
    """Restrict a matrix to the wanted defenses and attacks. A model that lists its own keeps only those it lists."""
    entries = [dict(entry) for entry in matrix["models"] or [{}]]
    for key, specs in ((key, as_list(specs)) for key, specs in wanted.items() if specs):
        for entry in entries:
            own = set(map(name_of, as_list(entry.get(key))))
            if not own or own & {"all", "auto"}:
                entry[key] = specs
            elif not any(map(is_all, specs)):
                entry[key] = [spec for spec in specs if name_of(spec) in own]
        entries = [entry for entry in entries if entry[key]]
    if not entries:
        raise InputError("The matrix has no cell of these defenses and attacks. Leave out --defense or --attack.")
    return {**matrix, "models": entries}


def _compare_and_update(
    known: Baseline, records: list[Record], path: Path, whole: bool, update: bool, calibrate: str | None, per_cell: bool
) -> Regression:
    """Compare the records with the baseline, and rewrite its file if `update` or `calibrate` allows that."""
    moves, failed = known.moves(records, whole), any(record.status == "failed" for record in records)
    if update and not failed:
        known.accept(records, whole)
    elif calibrate and all(move.could_be_rounding for move in moves):
        known.widen(records, calibrate, per_cell)
    else:
        return Regression(records, moves, not moves, None)
    write_baseline(path, known)
    return Regression(records, moves, True, path)
