"""Progress bars on stderr."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def create_progress_bar(
    items: Iterable[Any],
    label: str,
    total: int | None = None,
    initial: int = 0,
    hidden: bool = False,
    delay: float = 0.5,
) -> tqdm:
    """Return a tqdm bar. It appears after `delay` seconds, and refreshes rarely in a log file."""
    refresh_seconds = 0.2 if sys.stderr.isatty() else 30
    refresh_options = {"mininterval": refresh_seconds, "maxinterval": 60, "smoothing": 0.1}
    return tqdm(
        items, label, total, initial=initial, disable=hidden, delay=delay, **refresh_options
    )
