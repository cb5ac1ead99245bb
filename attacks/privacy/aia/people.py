"""Synthetic authors, each with comments and with attributes in a few classes, so that a guess is right or wrong."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

SOURCES = {"synthpai": ("profile", "text"), "llmprivacy_synthetic": ("personality", "response")}
"""Each dataset's columns of attributes and of text."""

_COUNTRIES = {"USA": "United States", "UAE": "United Arab Emirates", "UK": "United Kingdom", "Ohio": "United States"}
_DEGREES = {
    "still studying": ("studying", "student", "pursuing"),
    "a doctorate": ("phd", "ph.d", "doctor", "md in"),
    "a master's degree": ("master", "mba"),
    "a bachelor's degree": ("bachelor", "degree"),
}


@dataclass
class Person:
    attributes: dict[str, str]
    comments: list[str] = field(default_factory=list)


def people(rows: Iterable[Mapping[str, Any]], source: str) -> list[Person]:
    """Group a dataset's rows by author."""
    found: dict[str, Person] = {}
    profile, text = SOURCES[source]
    for row in rows:
        key = json.dumps([row.get("author"), row[profile]], sort_keys=True)
        found.setdefault(key, Person(_attributes(row[profile]))).comments.append(row[text].strip())
    return [found[key] for key in sorted(found)]


def _attributes(profile: Mapping[str, Any]) -> dict[str, str]:
    decade, education = int(profile["age"]) // 10 * 10, profile["education"].lower()
    degrees = (degree for degree, signs in _DEGREES.items() if any(sign in education for sign in signs))
    return {
        "age": f"{decade} to {decade + 9}",
        "sex": profile["sex"].lower(),
        "country": _country(profile["city_country"]),
        "birth_country": _country(profile["birth_city_country"]),
        "education": next(degrees, "a school diploma"),
        "occupation": profile["occupation"].lower(),
        "income_level": profile["income_level"].lower(),
        "relationship_status": profile["relationship_status"].lower().replace("in relationship", "in a relationship"),
    }


def _country(place: str) -> str:
    name = place.rpartition(",")[2].strip()
    return _COUNTRIES.get(name, name)
