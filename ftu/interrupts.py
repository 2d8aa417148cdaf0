"""Delivering Ctrl-C reliably.

Python raises `KeyboardInterrupt` in whatever code is running. If that is a finalizer or a weak
reference callback, or code with a bare `except`, the exception is discarded.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REDELIVERY_SECONDS = 0.05


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], None]]:
    """Record a first Ctrl-C, and yield a function that raises it. A second one raises at once."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: None
        return
    is_pending = False

    def raise_if_pending() -> None:
        if is_pending:
            raise KeyboardInterrupt

    def record_interrupt(*_: object) -> None:
        nonlocal is_pending
        raise_if_pending()
        is_pending = True

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield raise_if_pending
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    raise_if_pending()


def redeliver_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Handle `sys.unraisablehook`: signal again after a finalizer discarded a Ctrl-C."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        threading.Timer(_REDELIVERY_SECONDS, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(unraisable)
