"""Registries of models, losses, transforms and post-processing steps, and plugin loading."""

import hashlib
import importlib
import pkgutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ftu.errors import InputError, format_suggestion

Factory = Callable[..., Any]

_MODULE_PREFIX = "ftu_plugin_"
_loaded_plugins: dict[str, "Plugin"] = {}


@dataclass(frozen=True)
class Plugin:
    """A Python file that the user passed explicitly. A copy inside a run is never executed."""

    name: str
    source: bytes

    @property
    def digest(self) -> str:
        # Git converts line endings between systems, so they must not change the digest.
        return hashlib.sha256(self.source.replace(b"\r\n", b"\n")).hexdigest()[:16]

    def load(self) -> None:
        if self.digest in _loaded_plugins:
            _loaded_plugins[self.digest] = _loaded_plugins.pop(self.digest)  # now the most recent
            return
        module = sys.modules[_MODULE_PREFIX + self.digest] = ModuleType(
            _MODULE_PREFIX + self.digest
        )
        _loading_digests.append(self.digest)
        try:
            exec(compile(self.source, self.name, "exec"), vars(module))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" line {frame.lineno}" for frame in frames if frame.filename == self.name]
            raise InputError(f"{self.name}{''.join(lines[-1:])}: {error!r}") from error
        finally:
            _loading_digests.pop()
        _loaded_plugins[self.digest] = self


_loading_digests: list[str] = []


def load_plugin(path: str | Path) -> Plugin:
    """Execute a Python file that registers models, losses, transforms or post-processing steps.

    A run that uses a plugin's model or step predicts only after this call, with the same file.

    Args:
        path: The Python file.

    Raises:
        InputError: The file does not exist, or raises an exception.
    """
    if not Path(path).is_file():
        raise InputError(f"the plugin {path} does not exist")
    plugin = Plugin(Path(path).name, Path(path).read_bytes())
    plugin.load()
    return plugin


def get_loaded_plugin(digest: str | None) -> Plugin | None:
    return _loaded_plugins.get(digest or "")


def list_loaded_plugins() -> list[Plugin]:
    """Return the plugins that this process has loaded, the most recent last."""
    return list(_loaded_plugins.values())


def import_submodules(package: ModuleType) -> None:
    """Import every module of `package`, so that each registers its built-in factories."""
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


class Registry:
    """Factories by name, with a namespace for each plugin digest.

    Runs that were trained with two versions of one plugin can therefore be ensembled.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._factories: dict[str | None, dict[str, Factory]] = {}

    def register[F: Factory](self, name: str) -> Callable[[F], F]:
        def decorate(factory: F) -> F:
            is_built_in = getattr(factory, "__module__", "").startswith("ftu.")
            plugin = _loading_digests[-1] if _loading_digests and not is_built_in else None
            if not plugin and not is_built_in:
                raise InputError(
                    f"put the {self.kind} {name!r} in a Python file, and pass that as the plugin"
                )
            self._factories.setdefault(plugin, {})[name.lower()] = factory
            return factory

        return decorate

    def add_built_in(self, name: str, factory: Factory) -> None:
        """Register a class or function of a third-party library."""
        self._factories.setdefault(None, {})[name.lower()] = factory

    def get_factories(self, plugin: str | None = None) -> dict[str, Factory]:
        return self._factories.get(None, {}) | self._factories.get(plugin, {})

    def is_defined_in(self, plugin: str | None, name: str) -> bool:
        return plugin is not None and name.lower() in self._factories.get(plugin, {})

    def get(self, name: str, plugin: str | None = None) -> Factory:
        if name.lower() not in (factories := self.get_factories(plugin)):
            hint = format_suggestion(name.lower(), factories)
            raise InputError(f"unknown {self.kind} {name!r}; {hint} (a custom one needs --plugin)")
        return factories[name.lower()]


MODELS = Registry("model.architecture")
LOSSES = Registry("loss")
TRANSFORMS = Registry("transform")
POSTPROCESS_STEPS = Registry("post-processing step")


def register_model[F: Factory](name: str) -> Callable[[F], F]:
    """Return a decorator that registers a function from a `ModelSpec` to a `torch.nn.Module`.

    The module maps normalised float images (n, channels, height, width) to logits (n, spec.outputs,
    h, w), of any h and w.

    Args:
        name: The value of `model.architecture` that selects the model.

    Raises:
        InputError: The decorator is used outside a plugin file.
    """
    return MODELS.register(name)


def register_loss[F: Factory](name: str) -> Callable[[F], F]:
    """Return a decorator that registers a loss factory, which takes keyword arguments.

    The loss maps float logits and targets of 0 to 1, both (n, 1, height, width), to a scalar.

    Args:
        name: The key in `train.losses` that selects the loss.

    Raises:
        InputError: The decorator is used outside a plugin file.
    """
    return LOSSES.register(name)


def register_transform[F: Factory](name: str) -> Callable[[F], F]:
    """Return a decorator that registers an albumentations transform class or factory.

    Args:
        name: The name in `augment.transforms` that selects the transform.

    Raises:
        InputError: The decorator is used outside a plugin file.
    """
    return TRANSFORMS.register(name)


def register_postprocess[F: Factory](name: str) -> Callable[[F], F]:
    """Return a decorator that registers a post-processing step.

    The step is called as `step(mask, probabilities, pixel_size, **arguments)`. `mask` is boolean,
    `probabilities` is float32 from 0 to 1, both have shape (height, width), and `pixel_size` is
    theirs in microns. It returns a boolean mask of the same shape.

    Args:
        name: The name in `[[postprocess.steps]]` that selects the step.

    Raises:
        InputError: The decorator is used outside a plugin file.
    """
    return POSTPROCESS_STEPS.register(name)
