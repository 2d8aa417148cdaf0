"""Preconditions on a run, for the commands that use it."""

import logging

from ftu.errors import InputError, format_truncated_list
from ftu.registry import Plugin, get_loaded_plugin
from ftu.runs.run import Run

log = logging.getLogger(__name__)


def warn_if_unfinished(run: Run) -> None:
    if missing := run.missing_folds:
        log.warning(
            "%s lacks folds %s; using the rest", run.directory, format_truncated_list(missing)
        )


def require_finished_fold(run: Run) -> None:
    if not run.finished_folds:
        raise InputError(f"{run.directory} has no finished fold; run its command again")


def require_cross_validated(run: Run, purpose: str) -> None:
    if (kind := run.metadata.kind) != "folds":
        description = "an adapted run" if kind == "adapted" else f"a {kind}"
        description = "imported without folds" if run.metadata.weights_digest else description
        raise InputError(f"{run.directory} is {description}; {purpose} needs runs from `ftu train`")
    require_finished_fold(run)


def require_plugin(run: Run) -> Plugin | None:
    """Return the run's training plugin, which the user must have loaded."""
    plugin = get_loaded_plugin(run.metadata.plugin)
    if run.metadata.plugin and not plugin:
        raise InputError(
            f"{run.directory} needs the plugin that it was trained with, unchanged; pass it with "
            f"--plugin (the run's copy is {run.layout.plugin_file}: read it before you run it)"
        )
    return plugin
