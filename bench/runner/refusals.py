"""Collects the `InputError`s of the models that a matrix can't run, so that its other models still run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from bench.common.errors import InputError
from bench.records.schema import Record

log = logging.getLogger(__name__)


class ModelsRefused(InputError):
    """Raised at the end of a run that left out some of its models because of an `InputError`."""

    def __init__(self, message: str, records: list[Record]) -> None:
        super().__init__(message)
        self.records = records
        """The records of the models that did run. They are in the store too."""


class Refusals:
    """Puts off each model's `InputError` until the end of the run."""

    def __init__(self, several: bool) -> None:
        """Unless there are `several` models, an `InputError` is raised at once."""
        self._several = several
        self._reasons: list[str] = []

    @contextmanager
    def of(self, model: str) -> Iterator[None]:
        """Catch an `InputError` in the block, and note it as the reason why `model` is left out."""
        try:
            yield
        except InputError as error:
            if not self._several:
                raise
            log.error("The model %s is left out: %s", model, error)
            self._reasons.append(f"{model}: {error}")

    def conclude(self, records: list[Record]) -> list[Record]:
        """Return `records`, or raise `ModelsRefused` with them if any model was left out."""
        if self._reasons:
            kept = "The other models' records are stored, and these" if records else "These"
            raise ModelsRefused("\n".join([f"{kept} models were refused.", *self._reasons]), records)
        return records
