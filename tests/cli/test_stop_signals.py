"""A stop signal is never lost, wherever it lands. Each case runs in a process of its own, which it signals."""

import subprocess
import sys

import pytest

PRELUDE = """
import signal, sys, time
from raydec.cli.stop_signals import StopSignals

signals = StopSignals()
signals.install()

class Finalised:
    def __init__(self, action):
        self.action = action
    def __del__(self):
        self.action()
"""


def run(script):
    return subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(("name", "may_drain"), [("SIGINT", False), ("SIGTERM", True)])
def test_a_signal_that_lands_in_a_finaliser_still_interrupts(name, may_drain):
    result = run(f"""
try:
    Finalised(lambda: signal.raise_signal(signal.{name}))
    time.sleep(10)
except KeyboardInterrupt:
    print(signals.may_drain())
""")
    assert (result.stdout, result.stderr) == (f"{may_drain}\n", "")


def test_an_interrupt_that_was_caught_is_raised_again():
    result = run("""
signals.raise_if_received()
try:
    signal.raise_signal(signal.SIGINT)
except BaseException:
    pass
try:
    signals.raise_if_received()
except KeyboardInterrupt:
    print("stopped")
""")
    assert result.stdout == "stopped\n"


def test_other_errors_in_finalisers_are_still_reported():
    assert "ZeroDivisionError" in run("Finalised(lambda: 1 / 0)").stderr
