"""Lets two defenses that secure the very same weights share one run of a long attack.

`solid` and `layers:layers=0-1` are such twins where `solid` picks those layers. An attack's randomness comes from the
seed alone, so a second run would only repeat the first.
"""

from __future__ import annotations

import logging
from contextlib import suppress

from bench.common import distributed
from bench.common.cache_kinds import ResultsCache
from bench.common.fingerprint import harness_digest
from bench.common.hashing import digest
from bench.common.memo import read_cached, write_cached
from bench.records.schema import COPY, Record
from bench.runner.cells import Cell
from bench.runner.plugin_code import source_digest

log = logging.getLogger(__name__)


def from_twin(cell: Cell, blank: Record) -> Record | None:
    """Return the cell's record if a twin's is stored. `blank` is what is known once the defense is deployed."""
    store, key = cell.setup.store, _key(cell, blank)
    if key is None or store.refresh:
        return None
    named = read_cached(ResultsCache.TWINS.folder(store.folder) / f"{key}.json", key)
    twin = distributed.broadcast(store.result(*named[0]) if named else None)
    if twin is None or twin.status != "ok":
        return None
    log.info("%s secures the same weights, so its record %s is used.", twin.defense.label, twin.id)
    # When and where the attack ran remain the twin's.
    made = blank.provenance.model_dump(include={"command", "settings", "matrix"})
    own = {name: getattr(blank, name) for name in ("id", "code", "defense")}
    attack = twin.attack.model_copy(update={"notes": {**twin.attack.notes, "same_run_as": twin.id}})
    provenance = twin.provenance.model_copy(update=made)
    return twin.model_copy(
        update={**own, "attack": attack, "price": twin.price | blank.price, "provenance": provenance}
    )


def offer_to_twins(cell: Cell, record: Record) -> None:
    """Note where a twin of this cell's defense can find the record."""
    if (key := _key(cell, record)) and distributed.rank() == 0:
        with suppress(OSError):  # The twin then runs the attack itself.
            write_cached(ResultsCache.TWINS.folder(cell.setup.store.folder) / f"{key}.json", key, [cell.id, cell.code])


def _key(cell: Cell, record: Record) -> str | None:
    """Hash all that the result depends on but the defense's name. None means that the run is not to be shared."""
    defense = record.defense
    # What is released or changed depends on a defense's own keys.
    if not cell.attack.scales or record.attack.game != COPY or defense.releases or defense.changes_output:
        return None
    code = [harness_digest("runner"), source_digest(cell.attack)]
    return digest(cell.id_against([defense.deployment, defense.served]), record.group, code)
