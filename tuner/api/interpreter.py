"""What a run changes in its Python process, and puts back."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tuner.search.budget import Budget

# A measurement waits for the interpreter a dozen times. At Python's 5 ms, ranking would leave the card idle.
SWITCH_INTERVAL_S = 0.0002


@contextmanager
def running(budget: Budget) -> Iterator[None]:
    with _switching_often(), _stopping_on_interrupt(budget):
        yield


@contextmanager
def _switching_often() -> Iterator[None]:
    if (before := sys.getswitchinterval()) < 2 * SWITCH_INTERVAL_S:  # as within another run
        yield
        return
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


@contextmanager
def _stopping_on_interrupt(budget: Budget) -> Iterator[None]:
    """The first Ctrl-C lets the shape in hand have its final. The second raises KeyboardInterrupt."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def stop(*_: object) -> None:
        budget.interrupt()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
