"""Rows from the Hugging Face hub, in the data folder's columns."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from bench.data.catalog import Dataset

PROBE_SECONDS = 3


def why_unreachable(dataset: Dataset) -> str | None:
    """None if the hub will serve the dataset. One short request, since `datasets` would retry for minutes."""
    import huggingface_hub

    if dataset.hub is None:
        return "the hub has no copy of it (docs/data.md gives its columns)"
    if huggingface_hub.is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    try:
        huggingface_hub.dataset_info(dataset.hub, timeout=PROBE_SECONDS)
    except Exception as error:  # The HTTP client's errors share no base class with the hub's.
        return f"the hub did not serve {dataset.hub} ({type(error).__name__})"
    return None


def hub_rows(dataset: Dataset, split: str) -> Iterator[dict[str, Any]]:
    import datasets

    for config in dataset.configs:
        rows = datasets.load_dataset(
            dataset.hub, config, split=dataset.hub_splits.get(split, split), streaming=dataset.cap is not None
        )
        picked = (row for row in rows if all(row[column] == value for column, value in dataset.where.items()))
        first = next(picked, None)
        if first is None:
            raise LookupError("it has none of the rows that were expected")
        for row in islice(chain([first], picked), dataset.cap):
            kept = {column: row[column] for column in dataset.columns or row}
            yield {**kept, dataset.config_column: config} if dataset.config_column else kept
