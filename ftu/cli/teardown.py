"""Exiting without the interpreter's teardown, which takes a second once torch is imported."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ftu.registry import list_loaded_plugins


@contextmanager
def skip_teardown_on_success() -> Iterator[None]:
    """If the block calls `sys.exit(0)`, run the exit handlers and end the process at once."""
    try:
        yield
    except SystemExit as stop:
        if stop.code or list_loaded_plugins():  # a plugin may need the teardown to flush its files
            raise
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
