"""Conversion of the Python interface's arguments."""

import os
from collections.abc import Iterable
from pathlib import Path

from ftu.errors import InputError
from ftu.registry import Plugin, load_plugin

PathLike = str | os.PathLike[str]
"""A path. A `Run` counts as its directory."""
Paths = PathLike | Iterable[PathLike]


def convert_to_paths(paths: Paths | None) -> list[Path]:
    """Return a list of paths, given one path, several or None."""
    if paths is None:
        return []
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def load_plugins(paths: Paths | None) -> list[Plugin]:
    """Execute each plugin file."""
    return list(map(load_plugin, convert_to_paths(paths)))


def load_training_plugin(paths: Paths | None) -> Plugin | None:
    """Execute the plugin file of a training run, which has at most one."""
    if len(plugins := load_plugins(paths)) > 1:
        raise InputError(f"a run is trained with one --plugin file, got {len(plugins)}; merge them")
    return next(iter(plugins), None)
