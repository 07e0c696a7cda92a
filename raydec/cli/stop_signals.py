"""Turns the signals that stop a server into one KeyboardInterrupt."""

import signal
import sys
import threading
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_SECONDS = 0.05


class StopSignals:
    """The first stop signal raises KeyboardInterrupt. Later ones are only counted, so that the clean-up can finish."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._report_unraisable = sys.unraisablehook

    def install(self) -> None:
        sys.unraisablehook = self._on_unraisable
        for each in _STOP_SIGNALS:
            ignored_by_nohup = each == signal.SIGHUP and signal.getsignal(each) == signal.SIG_IGN
            if not ignored_by_nohup:
                signal.signal(each, self._on_signal)

    def raise_if_received(self) -> None:
        """Raises again an interrupt that some library has caught and dropped."""
        if self._received:
            raise KeyboardInterrupt

    def may_drain(self) -> bool:
        """SIGTERM and SIGHUP let the running requests finish. Ctrl-C, or a second signal, ends them with an error."""
        return len(self._received) == 1 and self._received[0] != signal.SIGINT

    def _on_signal(self, number: int, frame: object) -> None:
        self._received.append(number)
        if len(self._received) == 1:
            raise KeyboardInterrupt

    def _on_unraisable(self, unraisable: Any) -> None:
        """Python drops an exception from a finaliser or from an extension's set-up, so the signal is sent again."""
        if unraisable.exc_type is KeyboardInterrupt and self._received:
            arguments = (threading.main_thread().ident, self._received[0])
            self._received.clear()
            threading.Timer(_RETRY_SECONDS, signal.pthread_kill, arguments).start()
        else:
            self._report_unraisable(unraisable)
