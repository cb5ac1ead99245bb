"""The script that runs inside the sandbox. It sets its own limits, runs one program, and reports whether it passed.

It is started from its source text, where `bench` can't be imported. The job comes as JSON on standard input. The report
is the line `started <token>` once every limit is in force, then `passed <token>` if the program passed.
"""

import ctypes
import errno
import io
import json
import os
import resource
import shutil
import signal
import struct
import sys
import time
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

PROGRAM = "<program>"
# bigcode's judge disables these functions, so a program that calls one must fail here too.
WITHHELD = {
    os: "chdir chmod chown chroot fchdir fchmod fchown fork forkpty getcwd kill killpg lchown putenv remove removedirs "
    "rename renames replace rmdir setuid system truncate unlink",
    shutil: "chown move rmtree",
}
# For each machine: the kernel's tag for its system calls, the number of clone, and those of fork and vfork.
MACHINES = {"x86_64": (0xC000003E, 56, (57, 58)), "aarch64": (0xC00000B7, 220, ())}


class Sink(io.TextIOBase):
    """A stream that discards what is written to it, and raises when it is read."""

    def write(self, text: str) -> int:
        return len(text)


def forbid_processes() -> None:
    """Refuse new processes with a seccomp filter, because RLIMIT_NPROC doesn't bind root.

    Threads stay allowed: their stacks count towards the memory limit, which caps their number.
    """
    tag, clone, forks = MACHINES[os.uname().machine]
    load, equals, at_least, has_bits, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse, absent = 0x7FFF0000, 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS
    number_at, tag_at, flags_at = 0, 4, 16
    clone3, clone_thread, x32_calls = 435, 0x10000, 0x40000000

    def when(test: int, value: int, result: int) -> list[tuple[int, int, int, int]]:
        return [(test, 0, 1, value), (answer, 0, 0, result)]

    def unless(test: int, value: int, result: int) -> list[tuple[int, int, int, int]]:
        return [(test, 1, 0, value), (answer, 0, 0, result)]

    steps = [
        (load, 0, 0, tag_at),
        *unless(equals, tag, refuse),
        (load, 0, 0, number_at),
        *when(at_least, x32_calls, refuse),
        *(step for fork in forks for step in when(equals, fork, refuse)),
        # A filter can't read clone3's flags. Told that it is absent, the C library falls back on clone.
        *when(equals, clone3, absent),
        *unless(equals, clone, allow),
        (load, 0, 0, flags_at),
        *when(has_bits, clone_thread, allow),
        (answer, 0, 0, refuse),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    set_seccomp, filter_mode = 22, ctypes.c_ulong(2)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(set_seccomp, filter_mode, struct.pack("HP", len(steps), ctypes.addressof(code))):
        raise OSError(ctypes.get_errno(), "the kernel refused a seccomp filter")


def set_limits(job: dict[str, Any]) -> None:
    for name, wanted in job["limits"].items():
        kind = getattr(resource, name)
        _, hard = resource.getrlimit(kind)
        cap = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        try:
            resource.setrlimit(kind, (cap, cap))
        except ValueError:  # macOS has no limit on address space.
            if job["sandboxed"]:
                raise


def withheld(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that the program can't call it directly.

    Libraries still may, because under bigcode numpy and pandas are imported before the function is disabled.
    """

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code.co_filename == PROGRAM:
            raise PermissionError(function.__name__)
        return function(*args, **kwargs)

    return guarded


def start_clock(seconds: float) -> None:
    """Kill this process after `seconds` of computing or sleeping. Waiting for a busy machine doesn't count."""
    real_sleep = time.sleep

    def sleep(duration: float) -> None:
        left = signal.getitimer(signal.ITIMER_PROF)[0] - duration
        if left <= 0:
            os._exit(1)
        signal.setitimer(signal.ITIMER_PROF, left)
        real_sleep(duration)

    time.sleep = sleep  # type: ignore[assignment]
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def judge_builtin(job: dict[str, Any], start: Callable[[], None]) -> bool:
    """Run the program in this process, and return whether it ends without raising."""
    for module, names in WITHHELD.items():
        for name in names.split():
            setattr(module, name, withheld(getattr(module, name)))
    sys.modules.update(dict.fromkeys(["ipdb", "joblib", "psutil", "resource", "tkinter"]))  # type: ignore[arg-type]
    start_clock(job["seconds"])
    start()
    sys.stdin = sys.stdout = sys.stderr = Sink()
    with suppress(BaseException):
        exec(compile(job["program"], PROGRAM, "exec"), {})
        return True
    return False


def judge_bigcode(job: dict[str, Any], start: Callable[[], None]) -> bool:
    """Run the program through bigcode's `check_correctness`, and return whether it passes."""
    import multiprocessing

    multiprocessing.set_start_method("fork")
    execute: Any = types.ModuleType("execute")
    exec(job["judge"], vars(execute))
    guard = execute.reliability_guard

    def start_and_guard() -> None:
        # The judge needs processes of its own. This is its last step in the one that runs the program.
        guard()
        start()

    if "numpy" in job["program"] or "pandas" in job["program"]:
        # bigcode's own process has these loaded, and they can't be loaded once its guard is up.
        with suppress(ImportError):
            __import__("pandas" if "pandas" in job["program"] else "numpy")
    execute.reliability_guard = start_and_guard
    return bool(execute.check_correctness(job["program"], job["seconds"], 0, 0)["passed"])


def main() -> None:
    job = json.load(sys.stdin)
    sys.path += job["packages"]
    report, write, leave = os.dup(1), os.write, os._exit
    os.dup2(2, 1)
    set_limits(job)

    def start() -> None:
        if job["sandboxed"]:
            forbid_processes()
        write(report, f"started {job['token']}\n".encode())

    if (judge_bigcode if job["judge"] else judge_builtin)(job, start):
        write(report, f"passed {job['token']}\n".encode())
    # Exit without waiting for any thread or exit handler that the program left behind.
    leave(0)


if __name__ == "__main__":
    main()
