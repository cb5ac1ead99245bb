"""Each cell as a W&B run. The records are the truth; W&B mirrors them."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bench.api.record import CurvePoint, Record
from bench.errors import InputError
from bench.hashing import digest
from bench.runner.events import Observer

if TYPE_CHECKING:
    from bench.runner.plan import Cell

log = logging.getLogger(__name__)

Mode = Literal["online", "offline", "off"]
PROJECT = "semiopen-bench"
_SCORE_COLUMNS = ["victim", "deployed", "replica", "chance", "ratio", "n"]


class WandbRuns(Observer):
    """Online if the user is logged in and nothing of theirs is private, otherwise offline. It never prompts."""

    def __init__(self, folder: str | Path = "results", mode: Mode | None = None) -> None:
        self._folder, self._asked = Path(folder).expanduser(), mode
        self._options: dict[str, Any] = {}
        self._run: Any = None
        if mode == "online" and not _logged_in(_user_settings()):
            raise InputError("--wandb online needs a login. Run `wandb login`, or set WANDB_API_KEY.")

    def planned(self, pending: Sequence[Cell], stored: int) -> None:
        if not pending or self._asked == "off":
            log.info("W&B: %s.", "off" if pending else "nothing to log, since every cell is stored")
            return
        settings = _user_settings()
        mode, why = self._mode(settings, any(cell.setup.private for cell in pending))
        project, folder = settings.project or PROJECT, os.environ.get("WANDB_DIR") or self._folder
        if mode == "off":
            log.info("W&B: off (%s).", why)
            return
        if mode == "online":
            log.info(
                "W&B: online, to %s/%s at %s.", settings.entity or "your default entity", project, settings.base_url
            )
        else:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            log.info("W&B: offline, in %s (%s).", Path(folder) / "wandb", why)
        group = settings.run_group or f"matrix-{digest([cell.id for cell in pending])[:8]}"
        self._options = {"mode": mode, "project": project, "dir": str(folder), "group": group}

    def _mode(self, settings: Any, private: bool) -> tuple[Mode, str]:
        if self._asked:
            return self._asked, "as asked"
        if settings.mode in ("disabled", "offline", "dryrun"):
            return ("off" if settings.mode == "disabled" else "offline"), "by W&B's own setting"
        if not _logged_in(settings):
            return "offline", "not logged in"
        if private and "WANDB_MODE" not in os.environ:
            return "offline", "the model or the data is your own; --wandb online uploads"
        return "online", ""

    def started(self, cell: Cell) -> None:
        if not self._options:
            return
        import wandb

        # W&B would otherwise gather the host, paths, the git state and the console, none of which is in a record.
        quiet = {"silent": True, "console": "off", "disable_git": True, "save_code": False, "host": "-"}
        bare = {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False}
        self._run = wandb.init(
            id=uuid.uuid4().hex[:12],  # WANDB_RUN_ID would merge all cells into one run.
            name=os.environ.get("WANDB_NAME") or f"{' / '.join(cell.labels)} / seed {cell.seed}",
            reinit="create_new",
            settings=wandb.Settings(**quiet, **bare),
            **self._options,
        )

    def stepped(self, point: CurvePoint) -> None:
        if self._run:
            self._run.log({f"train/{key}": value for key, value in point.model_dump().items()}, step=point.step)

    def finished(self, record: Record) -> None:
        run, self._run = self._run, None
        if run:
            try:
                _mirror(record, run)
            finally:
                run.finish(exit_code=int(record.status == "failed"))

    def closed(self) -> None:
        run, self._run = self._run, None
        if run:
            run.finish(exit_code=1)


def _mirror(record: Record, run: Any) -> None:
    import wandb

    what = {"id", "group", "model", "base", "profile", "seed", "dtype", "budget", "defense", "attack"}
    run.config.update(record.model_dump(mode="json", include=what))
    rows = [[task, *(getattr(score, column) for column in _SCORE_COLUMNS)] for task, score in record.scores.items()]
    if rows:
        run.log({"scores": wandb.Table(columns=["task", *_SCORE_COLUMNS], data=rows)})
    run.summary.update(
        {
            **record.model_dump(include={"status", "reason", "warnings"}),
            **record.metrics,
            **{f"{name}_low": low for name, (low, _) in record.intervals.items()},
            **{f"{name}_high": high for name, (_, high) in record.intervals.items()},
            **{f"ratio/{task}": score.ratio for task, score in record.scores.items()},
            **{f"domain/{domain}": ratio for domain, ratio in record.domains.items()},
            **{f"cost/{name}": value for name, value in record.cost.model_dump().items()},
            **{f"price/{name}": value for name, value in record.price.items()},
        }
    )


def _user_settings() -> Any:
    """What W&B's settings files and environment variables say, read without starting its service."""
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def _logged_in(settings: Any) -> bool:
    from wandb.sdk.lib.wbauth import read_netrc_auth

    return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))
