"""The packages that Kaggle's image is known to have."""

from contextlib import suppress
from functools import cache
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# From users' reports, and from Colab's image, on which Kaggle's is built.
_PREINSTALLED = (
    *(
        "albumentations",
        "jinja2",
        "joblib",
        "lazy-loader",
        "matplotlib",
        "numpy",
        "opencv-python-headless",
        "pandas",
    ),
    *("pillow", "psutil", "pydantic", "safetensors", "scikit-image", "scikit-learn"),
    *("tensorboard", "tifffile", "timm", "torch", "torchvision", "tqdm"),
)


@cache
def list_kaggle_modules() -> frozenset[str]:
    """Return the installed top-level modules of those packages and their dependencies."""
    distributions, pending = set[str](), list[str](_PREINSTALLED)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in distributions:
            distributions.add(name)
            with suppress(metadata.PackageNotFoundError):
                requirements = map(Requirement, metadata.requires(name) or ())
                pending += [
                    requirement.name
                    for requirement in requirements
                    if not requirement.marker or requirement.marker.evaluate({"extra": ""})
                ]
    modules = metadata.packages_distributions().items()
    return frozenset(
        module for module, names in modules if distributions & set(map(canonicalize_name, names))
    )
