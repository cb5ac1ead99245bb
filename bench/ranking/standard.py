"""Decides which of a track's standard attacks must run against a defense."""

from collections.abc import Sequence
from functools import cache

from bench.common.files import configs_folder
from bench.common.yaml_files import read_yaml
from bench.ranking.schemes import scheme_name
from bench.records.built_in import built_in
from bench.records.schema import SCHEMA, DefenseUse, Record
from bench.records.tracks import AUTO_STOP, Track, figure_of, track_of


def required(track: Track, records: Sequence[Record], format: int = SCHEMA) -> list[str]:
    """Return the attacks that were standard in this record format, and may apply to the records' defense."""
    deployed = [record.defense for record in records if record.defense.releases is not None]
    standard = (name for name in track.attacks if _since().get(name, 1) <= format)
    return [name for name in standard if not deployed or any(_may_apply(name, defense) for defense in deployed)]


def auto_is_complete(records: Sequence[Record]) -> bool:
    """Whether one defense's records leave `--attack auto` nothing more to run."""
    if not records or any((figure_of(record) or 0) >= AUTO_STOP for record in records):
        return bool(records)
    versions = {name: known["version"] for name, known in built_in("attacks").items()}
    ran = {r.attack.label for r in records if r.status != "failed" and r.attack.version == versions.get(r.attack.name)}
    return ran.issuperset(required(track_of(records[0]), records))


def _may_apply(name: str, defense: DefenseUse) -> bool:
    """Whether the attack may apply: true unless the record shows that the deployment lacks what it needs."""
    attack = built_in("attacks").get(name, {})
    if "release" in attack.get("needs", ()):
        return bool(defense.releases) and (not attack["aims"] or scheme_name(defense) in attack["aims"])
    return "part" not in attack.get("needs", ()) or bool(defense.releases) or defense.secured_fraction not in (0, 1)


@cache
def _since() -> dict[str, int]:
    return read_yaml(configs_folder() / "standard-since.yaml")
