"""A model that is refused costs a matrix its own cells, and no other model's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from bench.common.errors import InputError
from bench.records.schema import Record

log = logging.getLogger(__name__)


class ModelsRefused(InputError):
    def __init__(self, message: str, records: list[Record]) -> None:
        super().__init__(message)
        self.records = records
        """Of the models that ran. They are stored."""


class Refusals:
    def __init__(self, several: bool) -> None:
        """Unless there are `several` models, a refusal is raised at once."""
        self._several = several
        self._reasons: list[str] = []

    @contextmanager
    def of(self, model: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self._several:
                raise
            log.error("The model %s is left out: %s", model, error)
            self._reasons.append(f"{model}: {error}")

    def conclude(self, records: list[Record]) -> list[Record]:
        if self._reasons:
            kept = "The other models' records are stored, and these" if records else "These"
            raise ModelsRefused("\n".join([f"{kept} models were refused.", *self._reasons]), records)
        return records
