"""Segment functional tissue units for Kaggle's HuBMAP + HPA competition."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Each name is imported on first use, so that scoring never waits for torch.
_MODULES = {
    "api.data": ["import_images", "load_slide", "read_table", "score", "show"],
    "api.prediction": ["evaluate", "predict", "segment"],
    "api.results": ["blend", "compare", "open_run", "write_report"],
    "api.training": ["adapt", "pseudo_label", "refit", "rescore", "sweep", "train"],
    "data.slides": ["Slide"],
    "errors": ["InputError"],
    "inference.masks": ["to_intervals", "to_mask"],
    "inference.predictor": ["Predictor"],
    "kaggle.kernel.submission": ["SubmissionKernel"],
    "kaggle.kernel.training": ["TrainingKernel"],
    "models.network": ["ModelSpec"],
    "registry": ["load_plugin", "register_loss", "register_model", "register_transform"],
    "runs": ["Run"],
}

if TYPE_CHECKING:
    from ftu import metrics, rle
    from ftu.api.data import import_images, load_slide, read_table, score, show
    from ftu.api.prediction import evaluate, predict, segment
    from ftu.api.results import blend, compare, open_run, write_report
    from ftu.api.training import adapt, pseudo_label, refit, rescore, sweep, train
    from ftu.data.slides import Slide
    from ftu.errors import InputError
    from ftu.inference.masks import to_intervals, to_mask
    from ftu.inference.predictor import Predictor
    from ftu.kaggle.kernel.submission import SubmissionKernel
    from ftu.kaggle.kernel.training import TrainingKernel
    from ftu.models.network import ModelSpec
    from ftu.registry import load_plugin, register_loss, register_model, register_transform
    from ftu.runs import Run
else:
    __all__ = ["metrics", "rle", *(name for names in _MODULES.values() for name in names)]

    def __getattr__(name: str) -> Any:
        if name in ("metrics", "rle"):
            return importlib.import_module(f"ftu.{name}")
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"ftu.{module}"), name)
        raise AttributeError(f"module 'ftu' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
