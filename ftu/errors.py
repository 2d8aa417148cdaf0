"""Errors that the user can fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """An invalid file, setting or argument. The command line prints it without a traceback."""


class DeadlineExceededError(Exception):
    """The deadline has passed. The checkpoint is saved, so training can resume."""


class ErrorCollector(list[str]):
    """A list of error messages, to be raised together as one `InputError`."""

    @contextmanager
    def collect(self, location: str = "") -> Iterator[None]:
        """Record an `InputError` raised in the block, with `location` as its prefix."""
        try:
            yield
        except InputError as error:
            self.extend(
                f"{location}: {line}" if location else line for line in str(error).splitlines()
            )

    def raise_if_any(self) -> None:
        if self:
            raise InputError("\n".join(self))


def format_suggestion(text: str, choices: Iterable[str]) -> str:
    """Return a hint for an unknown `text`: its closest match in `choices`, or the choices."""
    choices = list(choices)
    if matches := get_close_matches(text, choices, n=1):
        return f"did you mean {matches[0]!r}?"
    return f"choose from {format_truncated_list(choices, max_count=15)}"


def find_close_match(text: str, names: Iterable[str]) -> str | None:
    """Return the element of `names` of which `text` is probably a misspelling."""
    for name in names:
        mismatch_count = sum(
            actual != expected for actual, expected in zip(text, name, strict=False)
        )
        has_one_mismatch = len(text) == len(name) and mismatch_count == 1
        if (
            has_one_mismatch
            or sorted(text) == sorted(name)
            or get_close_matches(text, [name], 1, 0.8)
        ):
            return name
    return None


def format_truncated_list(names: Iterable[object], max_count: int = 10) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
