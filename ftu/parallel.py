"""Thread pools over slides."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import cv2

from ftu.errors import ErrorCollector
from ftu.progress import create_progress_bar


class _Identified(Protocol):
    @property
    def id(self) -> str: ...


def map_in_threads[S: _Identified, T](
    function: Callable[[S], T], slides: Sequence[S], label: str, thread_count: int | None = None
) -> Iterator[T]:
    """Yield `function(slide)` in order. The first exception cancels the remaining calls."""
    pool = ThreadPoolExecutor(thread_count or min(cv2.getNumberOfCPUs(), 8))
    try:
        yield from create_progress_bar(pool.map(function, slides), label, len(slides))
    finally:
        pool.shutdown(cancel_futures=True)


def map_collecting_errors[S: _Identified, T](
    function: Callable[[S], T], slides: Sequence[S], label: str
) -> list[T]:
    """Return `function(slide)` for every slide, or raise all `InputError`s together."""
    errors = ErrorCollector()

    def call_collecting_errors(slide: S) -> list[T]:
        with errors.collect(f"id {slide.id}"):
            return [function(slide)]
        return []

    results = [
        result
        for item_results in map_in_threads(call_collecting_errors, slides, label)
        for result in item_results
    ]
    errors.sort()
    errors.raise_if_any()
    return results
