"""Runs model-written programs in a bubblewrap sandbox, each in a new Python process."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from bench.common.errors import InputError

SECONDS = 3.0
"""The time limit for a program and its tests, as in bigcode-evaluation-harness."""
STALLED_SECONDS = 30.0
"""The wall-clock limit, which ends a program that neither computes nor sleeps, such as one in a deadlock."""
SCRATCH_BYTES = 64 * 2**20
LIMITS = {"RLIMIT_AS": 2**30, "RLIMIT_FSIZE": 16 * 2**20, "RLIMIT_NOFILE": 64, "RLIMIT_CPU": 10, "RLIMIT_CORE": 0}
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # The order of a set must not decide by chance whether a program passes.
    "PYTHONUTF8": "1",
    # Each extra thread or malloc arena would use up some of the limited address space.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/nix/store")
# A correct program that checks the sandbox: it imports compiled and pure modules, and writes a file.
CANARY = "import decimal, math, random, statistics, zlib\nopen('canary', 'w').write('x')"


class SandboxError(RuntimeError):
    """The sandbox failed, so nothing is known about the program."""


@dataclass(frozen=True)
class Sandbox:
    """Runs a Python program under limits on time and memory, and reports whether it passes."""

    bwrap: str | None
    """The path of the bubblewrap executable, or None to run without it."""
    judge: str | None = None
    """The source of bigcode's `execute` module, or None for the built-in judge."""
    seconds: float = SECONDS

    def passes(self, program: str) -> bool:
        """Whether the program runs to its end, inside the limits and without raising."""
        token = secrets.token_hex(16)
        job = {
            "program": program,
            "token": token,
            "seconds": self.seconds,
            "judge": self.judge,
            "limits": LIMITS,
            "packages": _packages(),
            "sandboxed": self.bwrap is not None,
        }
        report, errors = self._run(json.dumps(job).encode())
        if f"started {token}" not in report:
            raise SandboxError(f"The sandbox did not start the program: {errors or 'it gave no reason'}")
        return f"passed {token}" in report

    def check(self) -> None:
        """Raise `SandboxError` unless a program that is known to be correct passes."""
        if not self.passes(CANARY):
            raise SandboxError("A right program fails in the sandbox: it can't import modules or write a file.")

    def _run(self, job: bytes) -> tuple[str, str]:
        # Output goes to files, not pipes, so that the limit on a file's size caps it.
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryFile() as report,
            tempfile.TemporaryFile() as errors,
        ):
            try:
                process = subprocess.Popen(
                    self._command(),
                    stdin=subprocess.PIPE,
                    stdout=report,
                    stderr=errors,
                    cwd=folder,
                    env=_environment(),
                    start_new_session=True,
                )
            except OSError as error:
                raise SandboxError(f"The sandbox could not be launched: {error}") from error
            try:
                process.communicate(job, timeout=STALLED_SECONDS)
                # bubblewrap turns its child's death into an exit status, so this signal came from outside.
                if self.bwrap and process.returncode < 0:
                    raise SandboxError(f"The sandbox was killed from outside, by signal {-process.returncode}.")
            except subprocess.TimeoutExpired:
                pass
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            report.seek(0)
            errors.seek(0)
            last_error = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            return report.read().decode(errors="replace"), last_error

    def _command(self) -> list[str]:
        python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        child = [python, "-SPB", "-c", Path(__file__).with_name("sandbox_child.py").read_text(encoding="utf-8")]
        if self.bwrap is None:
            return child
        # Only Python's libraries, not its whole prefix, which can be a home folder.
        libraries = [os.path.join(os.path.realpath(sys.base_prefix), name) for name in {"lib", sys.platlibdir}]
        shown = [*SYSTEM, *libraries, *_packages(), python]
        return [
            self.bwrap,
            *("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"),
            *("--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
            *(word for path in shown for word in ("--ro-bind-try", path, path)),
            # No real device is shown: run by root, a program would own it and could change its mode.
            *("--symlink", "/tmp/.null", "/dev/null", "--remount-ro", "/"),
            *child,
        ]


def open_sandbox(judge: str = "builtin", unsandboxed: bool = False) -> Sandbox:
    """Return a sandbox that has passed `check`. If bubblewrap doesn't work, `unsandboxed` allows running without it."""
    source = _bigcode_source() if judge == "bigcode" else None
    bwrap = shutil.which("bwrap")
    try:
        if bwrap is None:
            raise SandboxError("bubblewrap is not installed.")
        return _checked(Sandbox(bwrap, source))
    except SandboxError as error:
        if unsandboxed:
            return _checked(Sandbox(None, source))
        raise InputError(
            f"Code tasks run programs that a model wrote, and there is no working sandbox for them. {error} "
            "Install bubblewrap 0.7 or later (`apt install bubblewrap`) and allow user namespaces, leave the task "
            "out with --tasks, or pass --unsafe-no-sandbox to run the programs with your own rights."
        ) from error


@cache
def _checked(sandbox: Sandbox) -> Sandbox:
    sandbox.check()
    return sandbox


def _bigcode_source() -> str:
    """Return the source of bigcode's `execute` module. Importing its package would load every task's dependencies."""
    spec = find_spec("bigcode_eval")
    for folder in (spec and spec.submodule_search_locations) or []:
        path = Path(folder, "tasks", "custom_metrics", "execute.py")
        if path.is_file():
            return path.read_text(encoding="utf-8")
    raise InputError(
        "--code-judge bigcode needs bigcode-evaluation-harness, which is not installed. Run `git clone "
        "https://github.com/bigcode-project/bigcode-evaluation-harness` and `pip install --no-deps -e "
        "bigcode-evaluation-harness`, or use --code-judge builtin."
    )


def _packages() -> list[str]:
    return sorted({os.path.realpath(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")})


def _environment() -> dict[str, str]:
    # Some builds of Python find their own shared library only through this.
    return ENVIRONMENT | {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
