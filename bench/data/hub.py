"""Downloads datasets from the Hugging Face hub, and tells an unreachable hub from a failing one."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from time import sleep
from typing import Any
from zipfile import ZipFile

from bench.common.errors import InputError
from bench.data.datasets import DATASETS, Archive, Dataset

CONNECT_SECONDS = 4
REPLY_SECONDS = 15
RETRIES = 4
"""How often a failed request is retried. The wait starts at a second and doubles, unless the hub asks for another."""
LOOK_UP_RETRIES = 2
PROBE_DATASETS = ("eval/arc_easy", "train/alpaca")
"""Two public datasets. If requests for both are refused too, the network is assumed to block every dataset."""

_TEMPORARY_STATUSES = (408, 429, *range(500, 600))
_REFUSAL_STATUSES = (401, 403, 404, 407, 410, 451)
_GATED = (
    "If it is gated, accept its terms and run `hf auth login`. Otherwise put a copy into a data folder "
    "(see docs/data-and-tasks.md) and pass --data-dir, or choose a --profile that doesn't need it."
)
_LATER = "Run the command again later, or set HF_HUB_OFFLINE=1 to do without the hub."


class HubFault(InputError):
    """The hub is reachable, but a request failed. The run stops, and does not fall back on other data."""


class Hub:
    """Downloads datasets' rows, and checks whether the hub is reachable.

    A run may fall back on offline data only if the hub is unreachable, never because of a temporary error.
    """

    def __init__(self) -> None:
        self._connected = False
        self._no_route: str | None = None
        self._refusals: dict[str, str | None] = {}

    def why_unreachable(self, dataset: Dataset) -> str | None:
        """Return why the dataset can't be downloaded from this machine, or None if it can.

        Raises `HubFault` if the hub is reachable but fails, or refuses only this dataset.
        """
        from huggingface_hub import constants, is_offline_mode

        if dataset.hub is None:
            return "the hub has no copy of it (docs/data-and-tasks.md gives its columns)"
        if is_offline_mode():
            return "HF_HUB_OFFLINE is set"
        if os.environ.get("HF_DATASETS_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES:
            return "HF_DATASETS_OFFLINE is set"
        refusal = self._no_route or self._refusal(dataset.hub)
        if refusal is None or self._no_route:
            return refusal
        if None in self._refusals.values() or not all(
            self._refusal(str(DATASETS[name].hub)) for name in PROBE_DATASETS
        ):
            raise HubFault(f"The hub serves other datasets, but not {dataset.hub} ({refusal}). {_GATED}")
        return f"this network lets no dataset through from the hub ({refusal})"

    def rows(self, dataset: Dataset, split: str) -> Iterator[dict[str, Any]]:
        """Download a split and yield its selected rows and columns. Raises `HubFault` if that fails despite retries."""
        try:
            for config in dataset.configs:
                rows = self._open_with_retries(dataset, config, split)
                picked = (row for row in rows if all(row[column] == value for column, value in dataset.where.items()))
                first = next(picked, None)
                if first is None:
                    raise LookupError("it has none of the rows that were expected")
                for row in islice(chain([first], picked), dataset.cap):
                    kept = {column: row[column] for column in dataset.columns or row}
                    yield {**kept, dataset.config_column: config} if dataset.config_column else kept
        except Exception as error:  # `datasets` lets its dependencies' many kinds of error through.
            if is_denied(error):  # The hub describes a gated dataset to anyone, and refuses only its files.
                raise HubFault(f"The hub denies you the files of {dataset.hub}. {_GATED}") from error
            raise HubFault(f"Downloading {dataset.hub} failed ({type(error).__name__}: {error}). {_LATER}") from error

    def _open_with_retries(self, dataset: Dataset, config: str | None, split: str) -> Iterable[dict[str, Any]]:
        """Open a split, retrying after temporary errors. The libraries retry downloads, but not metadata requests."""
        failures: Counter[str] = Counter()
        while True:
            try:
                return _load_split(dataset, config, split)
            except Exception as error:
                path = _failed_request_path(error)
                if path is None or failures[path] >= LOOK_UP_RETRIES:
                    raise
                failures[path] += 1
            sleep(failures[path])
            self._request_metadata(str(dataset.hub))  # This waits out a rate limit.

    def _refusal(self, repo: str) -> str | None:
        """Return why a request for the repository is refused or can't connect, or None if it succeeds."""
        from huggingface_hub.utils import httpx

        if repo in self._refusals:
            return self._refusals[repo]
        try:
            self._refusals[repo] = _refusal_in(self._request_metadata(repo))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            if self._connected or not _has_no_route(error):
                raise HubFault(f"The hub failed to answer for {repo} ({cause}). {_LATER}") from error
            self._no_route = f"the hub is out of reach ({cause})"
            return self._no_route
        return self._refusals[repo]

    def _request_metadata(self, repo: str) -> Any:
        """Request the repository's metadata, with retries, and return the response."""
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, httpx

        url = f"{constants.ENDPOINT}/api/datasets/{repo}"
        timeout = httpx.Timeout(REPLY_SECONDS, connect=CONNECT_SECONDS)
        get = partial(http_backoff, "GET", url, headers=build_hf_headers(), timeout=timeout)
        if not self._connected:
            # A connection gets just one more try, so that a machine with no network is not kept waiting.
            failures, reply = (httpx.ConnectError, httpx.ConnectTimeout), None
            try:
                reply = get(max_retries=1, retry_on_exceptions=failures, retry_on_status_codes=())
            except httpx.TransportError as error:
                if _has_no_route(error):
                    raise
            self._connected = True
            if reply is not None and (reply.is_success or reply.status_code in _REFUSAL_STATUSES):
                return reply
        reply = get(
            max_retries=RETRIES, retry_on_exceptions=httpx.TransportError, retry_on_status_codes=_TEMPORARY_STATUSES
        )
        if reply.status_code not in _REFUSAL_STATUSES:
            hf_raise_for_status(reply)
        return reply


def is_denied(error: BaseException | None) -> bool:
    """Whether the error comes from a dataset that is gated, private or gone, so that waiting won't help."""
    from datasets.exceptions import DatasetNotFoundError
    from huggingface_hub.errors import RepositoryNotFoundError

    # `GatedRepoError` is a `RepositoryNotFoundError`. `datasets` may raise its own error instead, with no cause.
    denials = (RepositoryNotFoundError, DatasetNotFoundError)
    return error is not None and (isinstance(error, denials) or is_denied(error.__cause__))


def _has_no_route(error: Exception) -> bool:
    from huggingface_hub.utils import httpx

    if isinstance(error, httpx.ProxyError):  # Its text is the proxy's status line.
        return str(error).startswith(tuple(map(str, _REFUSAL_STATUSES)))
    return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)


def _failed_request_path(error: BaseException | None) -> str | None:
    """Return the URL path of the request whose temporary failure caused `error`, or None if it had another cause."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import httpx

    if isinstance(error, HfHubHTTPError):
        return error.response.url.path if error.response.status_code in _TEMPORARY_STATUSES else None
    if isinstance(error, httpx.TransportError):
        return error.request.url.path
    return _failed_request_path(error.__cause__) if error else None


def _refusal_in(reply: Any) -> str | None:
    if reply.status_code == 401 and "authorization" in reply.request.headers:
        raise HubFault("The hub rejects your token. Run `hf auth login`, or unset HF_TOKEN.")
    if reply.status_code in _REFUSAL_STATUSES:
        return f"HTTP {reply.status_code}"
    try:
        reply.json()
    except ValueError:
        return "another page comes in its place"
    return None


def _load_split(dataset: Dataset, config: str | None, split: str) -> Iterable[dict[str, Any]]:
    if dataset.archive:
        return _load_archive(str(dataset.hub), dataset.archive)
    import datasets

    rows: Iterable[dict[str, Any]] = datasets.load_dataset(
        dataset.hub, config, split=dataset.hub_splits.get(split, split), streaming=dataset.cap is not None
    )
    return rows


def _load_archive(repo: str, archive: Archive) -> Iterable[dict[str, Any]]:
    from huggingface_hub import hf_hub_download

    with ZipFile(hf_hub_download(repo, archive.file, repo_type="dataset", revision=archive.revision)) as zipped:
        return archive.rows(zipped.read(archive.member))
