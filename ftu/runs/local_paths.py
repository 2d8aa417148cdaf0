"""The settings that name a local file or run, and the form in which a run stores them."""

from pathlib import Path

from ftu.config import HUB_PREFIX, Config
from ftu.errors import InputError
from ftu.files import hash_file, hash_value
from ftu.runs.requirements import require_finished_fold
from ftu.runs.run import Run

WEIGHTS_KEY, INITIAL_RUN_KEY = "model.weights", "train.init_from"


def list_local_paths(config: Config) -> dict[str, str]:
    """Return the value of each setting that names a local path."""
    values = {WEIGHTS_KEY: config.model.weights, INITIAL_RUN_KEY: config.train.init_from}
    return {
        key: value for key, value in values.items() if value and not value.startswith(HUB_PREFIX)
    }


def replace_local_paths(config: Config) -> Config:
    """Return the config as a run stores it, with each local path replaced by `NAME@HASH`."""
    replacements = {}
    for key, value in list_local_paths(config).items():
        if not (path := Path(value)).exists():
            advice = f"; pass its path again, with --set {key}=PATH" if "@" in value else ""
            raise InputError(f"{key}: {value} does not exist{advice}")
        files = _list_initial_weights(path) if key == INITIAL_RUN_KEY else [path]
        replacements[key] = f"{path.resolve().name}@{hash_value(list(map(hash_file, files)), 16)}"
    if config.model.weights and not config.model.pretrained:
        raise InputError("model.weights needs model.pretrained=true")
    return config.apply_overrides(replacements)


def _list_initial_weights(path: Path) -> list[Path]:
    if (run := Run.open(path)).metadata.kind == "blend":
        raise InputError(f"train.init_from: {path} is a blend; name one of its runs")
    require_finished_fold(run)
    return list(map(run.layout.get_weights_file, run.finished_folds))
