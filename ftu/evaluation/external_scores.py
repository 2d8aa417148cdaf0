"""The scores of `ftu evaluate`, stored with the run for reports and comparisons."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import pandas as pd

from ftu.data.csv_files import write_table
from ftu.data.digests import compute_digest
from ftu.data.slides import Slide
from ftu.files import hash_value, wrap_read_errors
from ftu.postprocessing.thresholds import read_thresholds
from ftu.runs.run import Run

log = logging.getLogger(__name__)


def save_external_scores(
    run: Run, name: str, slides: Sequence[Slide], scores: pd.DataFrame
) -> None:
    """Store `scores` under the directory's `name` and a digest of its slides."""
    digests = list(map(compute_digest, slides))
    if set(digests) <= {slide.digest for slide in run.slides.values()}:
        return  # the run's own slides are in its out-of-fold score
    path = run.layout.external_scores_directory / f"{name}-{hash_value(sorted(digests))}.csv"
    try:
        write_table(path, scores.assign(digest=digests, run_state=_compute_state_digest(run)))
    except OSError as error:
        log.warning("warning: the scores could not be stored in the run: %s", error)


def load_external_scores(run: Run) -> dict[str, pd.DataFrame]:
    """Return the tables by `NAME-DIGEST`, except those from an earlier state of the run."""
    tables = {}
    for path in sorted(run.layout.external_scores_directory.glob("[!.]*.csv")):
        with wrap_read_errors(path):
            table = pd.read_csv(path, dtype=dict.fromkeys(("id", "digest", "run_state"), str))
            if (table["run_state"] == _compute_state_digest(run)).all():
                tables[path.stem] = table
    return tables


def format_external_titles(keys: Iterable[str]) -> dict[str, str]:
    """Return a title for each `NAME-DIGEST`: the name alone, unless two keys share it."""
    names = {key: key.rpartition("-")[0] for key in keys}
    counts = Counter(names.values())
    return {key: name if counts[name] == 1 else key for key, name in names.items()}


def _compute_state_digest(run: Run) -> str:
    steps = [step.model_dump() for step in run.config.postprocess.steps]
    return hash_value(
        [run.finished_folds, run.config.predict.model_dump(), read_thresholds(run), *steps]
    )
