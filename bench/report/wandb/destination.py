"""Decides where W&B runs are logged, and starts them. Nothing here prompts for a login."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bench.common.errors import InputError, WandbFailure

log = logging.getLogger(__name__)

Mode = Literal["online", "offline", "off"]
PROJECT = "semiopen-bench"
UPLOAD_SECONDS = 120
"""How long to wait for an upload. Without a limit, an outage would hold up every later cell."""


@dataclass(frozen=True)
class Destination:
    """The mode, project and local folder in which W&B runs are started."""

    mode: Literal["online", "offline"]
    entity: str | None
    project: str
    folder: Path

    def start(self, job_type: str, name: str, group: str | None = None, config: dict[str, Any] | None = None) -> Any:
        import wandb

        # W&B would otherwise gather the host, paths, the git state and the console, none of which is in a record.
        quiet: dict[str, Any] = {"silent": True, "console": "off", "disable_git": True, "save_code": False, "host": "-"}
        bare: dict[str, Any] = {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False}
        program: dict[str, Any] = dict.fromkeys(["program", "program_relpath", "program_abspath"], "bench")
        return wandb.init(
            id=uuid.uuid4().hex[:12],  # WANDB_RUN_ID would merge all runs into one.
            name=os.environ.get("WANDB_NAME") or name,
            group=os.environ.get("WANDB_RUN_GROUP") or group,
            job_type=job_type,
            config=config,
            mode=self.mode,
            project=self.project,
            dir=str(self.folder.resolve()),  # W&B's service keeps the working folder that it started in.
            reinit="create_new",
            settings=wandb.Settings(
                **quiet, **bare, **program, finish_timeout=UPLOAD_SECONDS, finish_timeout_raises=True
            ),
        )


def choose_destination(folder: str | Path, asked: Mode | None, private: bool) -> Destination | None:
    """Return where to log, or None if W&B is off.

    Unless a mode is `asked` for, it is online if the user is logged in and nothing is `private`, and otherwise offline.
    W&B's own settings can turn it off or offline, and WANDB_MODE=online uploads private runs too.
    """
    if asked == "off":
        log.info("W&B: off.")
        return None
    settings = _user_settings()
    mode, why = _mode(settings, asked, private)
    if mode == "off":
        log.info("W&B: off (%s).", why)
        return None
    home = Path(os.environ.get("WANDB_DIR") or folder).expanduser()
    found = Destination(mode, settings.entity, settings.project or PROJECT, home)
    if mode == "online":
        log.info(
            "W&B: online, to %s/%s at %s.", found.entity or "your default entity", found.project, settings.base_url
        )
    else:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        log.info("W&B: offline, in %s (%s).", home / "wandb", why)
    return found


def required_destination(folder: str | Path, mode: Literal["online", "offline"], what: str) -> Destination:
    """Return where to log for a command whose only job is to log. Online, it requires a login."""
    if mode == "online":
        require_login(what)
    destination = choose_destination(folder, mode, private=False)
    assert destination
    return destination


def table_of(rows: Sequence[dict[str, Any]]) -> Any:
    import wandb

    return wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])


def require_login(what: str) -> None:
    if not _logged_in(_user_settings()):
        raise InputError(f"{what} needs a login. Run `wandb login`, or set WANDB_API_KEY.")


@contextmanager
def wandb_errors(purpose: str) -> Iterator[None]:
    """Turn any error of W&B inside the block into a `WandbFailure` that says "W&B failed to <purpose>"."""
    try:
        yield
    except (InputError, WandbFailure):
        raise
    except Exception as error:  # W&B raises the errors of its transport as well as its own.
        raise WandbFailure(f"W&B failed to {purpose} ({type(error).__name__}: {error}). Try again later.") from error


def _mode(settings: Any, asked: Mode | None, private: bool) -> tuple[Mode, str]:
    """Return the mode to log in, and the reason for it."""
    if asked:
        return asked, "as asked"
    if settings.mode in ("disabled", "offline", "dryrun"):
        return ("off" if settings.mode == "disabled" else "offline"), "by W&B's own setting"
    if not _logged_in(settings):
        return "offline", "not logged in"
    if private and "WANDB_MODE" not in os.environ:
        return "offline", "the model or the data is your own; --wandb online uploads"
    return "online", ""


def _user_settings() -> Any:
    """Read W&B's settings from its files and environment variables, without starting its service."""
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def _logged_in(settings: Any) -> bool:
    from wandb.sdk.lib.wbauth import read_netrc_auth

    return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))
