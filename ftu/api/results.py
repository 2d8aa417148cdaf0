"""Opening, blending, auditing, comparing and reporting on finished runs, all without torch."""

from pathlib import Path

import pandas as pd

from ftu.api.arguments import PathLike, Paths, convert_to_paths, load_plugins
from ftu.evaluation.blend_weights import GivenWeights
from ftu.evaluation.blending import blend_runs
from ftu.evaluation.comparing import compare_pools, pool_runs
from ftu.evaluation.out_of_fold import open_scored_run
from ftu.runs.run import Run


def open_run(folder: PathLike) -> Run:
    """Open a run, without executing any code in it.

    Args:
        folder: The run directory.

    Raises:
        InputError: It is no run, is damaged, or has a newer format.
    """
    run = Run.open(Path(folder))
    return open_scored_run(run) if run.finished_folds else run


def blend(
    runs: Paths, out: PathLike, *, weights: GivenWeights = (), plugin: Paths | None = None
) -> Run:
    """Weight runs by their out-of-fold predictions, and return the blend as a new run.

    Args:
        runs: One or more cross-validated runs, with the same folds and post-processing steps.
        out: The new or empty run directory.
        weights: For some organs, a weight of 0 or more for each run, such as `{"lung": [0, 1]}`.
            The other organs' weights are chosen out of fold.
        plugin: The Python file or files that define the runs' own steps.

    Raises:
        InputError: The runs cannot be blended, or `out` is not empty.
    """
    load_plugins(plugin)
    return blend_runs(list(map(open_scored_run, convert_to_paths(runs))), Path(out), weights)


def audit_labels(run: PathLike) -> pd.DataFrame:
    """Rank the training slides by how confidently the out-of-fold model contradicts their label.

    Args:
        run: A run with an out-of-fold score.

    Returns:
        A row for each scored slide, the most doubtful first: `id`, `organ`, `doubt` (standard
        deviations above its organ's median), `suspect` (a doubt of 3 or more), `dice`, `reason` and
        `rle`. That is the official label, with a flip, transposition or shift undone if one was
        found, so the table can be passed to `train` as `relabel`.

    Raises:
        InputError: The run cannot be opened, or has no out-of-fold score.
    """
    from ftu.evaluation.audit import audit_run  # SciPy is slow to import

    opened = open_scored_run(Path(run))
    opened.require_score()
    return audit_run(opened)


def compare(runs: Paths) -> pd.DataFrame:
    """Compare recipes with the first. Runs that differ only in their seed are pooled.

    Args:
        runs: One or more runs, each with a finished fold.

    Returns:
        A row for each recipe, measure and organ: its mean `dice`, the counts of `seeds` and
        `slides`, its `difference` from the baseline with the 95% interval `low` to `high`, a
        `verdict`, and the data that a verdict `needs`.

    Raises:
        InputError: `runs` is empty, or a run cannot be opened.
    """
    return compare_pools(pool_runs(list(map(open_scored_run, convert_to_paths(runs)))))


def write_report(runs: Paths, out: PathLike = "report.html") -> None:
    """Write one HTML file that describes the first run, and compares any others with it.

    Args:
        runs: One or more runs, each with a finished fold.
        out: A new file, or an earlier report.

    Raises:
        InputError: A run cannot be opened, or `out` is another file.
    """
    from ftu.report import page  # matplotlib is slow to import

    page.check_report_path(Path(out))
    page.render_report(list(map(open_scored_run, convert_to_paths(runs))), Path(out))
