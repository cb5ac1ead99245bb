"""Delays Ctrl-C and SIGTERM until a checkpoint has been saved."""

import logging
import signal
import threading
from typing import Any, NoReturn

log = logging.getLogger(__name__)


class Interruption:
    """A context manager that delays the first Ctrl-C or SIGTERM until its block ends. A second one acts at once."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}
        self.signal = 0
        """The number of the signal that has arrived, or 0."""

    def __enter__(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM) if self._enabled else ():
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._handlers[number] = signal.signal(number, self._note)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._release()
        if self.signal and kind not in (KeyboardInterrupt, SystemExit):
            self.stop(self.signal)

    def stop(self, number: int) -> NoReturn:
        """Raise the exception that ends the process as the signal `number` would have."""
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        self._release()
        log.warning("Saving a checkpoint, from which the same command resumes. Interrupt again to stop at once.")

    def _release(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
