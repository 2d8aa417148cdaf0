"""Reading another program's checkpoint, and matching its tensors to a network's."""

import pickle
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftu.errors import InputError, format_truncated_list
from ftu.files import require_file
from ftu.models.network import load_tensors

_UNUSED_BUFFER = "num_batches_tracked"
_HINTS = {
    "classification_head": "model.args.aux_params",
    "segmentation_head": "model.output_organs, or model.single_output",
    "attention": "model.args.decoder_attention_type",
    "decoder": "model.architecture, model.encoder and model.decoder_channels",
    "encoder": "model.encoder: smp's `resnet34` and timm's `tu-resnet34` differ in their names",
}


class _Placeholder:
    """Takes the place of each class or function that a pickle names, so that none of them runs."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return every tensor in the file. The keys of nested dicts are joined with dots."""
    require_file(path)
    is_safetensors = path.suffix.lower() == ".safetensors"
    content = load_tensors(path) if is_safetensors else _load_pickled_tensors(path)
    if not (tensors := dict(_find_tensors(content, ""))):
        raise InputError(f"{path} holds no state dict; save model.state_dict(), not the model")
    return tensors


def select_tensors(
    stored: Mapping[str, Tensor], expected: Mapping[str, Tensor], prefix: str | None = None
) -> dict[str, Tensor]:
    """Return the `stored` tensor for each `expected` name, or raise naming one that differs."""
    prefix = _find_prefix(stored, expected) if prefix is None else prefix
    tensors = {
        name.removeprefix(prefix): value
        for name, value in stored.items()
        if name.startswith(prefix) and not name.endswith(_UNUSED_BUFFER)
    }
    tensors |= {name: value for name, value in expected.items() if name.endswith(_UNUSED_BUFFER)}
    for name, tensor in expected.items():
        if name not in tensors:
            names = format_truncated_list(stored, max_count=2)
            raise _create_mismatch_error(prefix + name, f"is missing (the file has {names})")
        if (shape := list(tensors[name].shape)) != list(tensor.shape):
            cause = f"has shape {shape}, expected {list(tensor.shape)}"
            raise _create_mismatch_error(prefix + name, cause)
        if not tensors[name].isfinite().all():
            raise InputError(f"the tensor {prefix}{name} holds NaN or infinity")
    # Beside the network's own modules, a training script may store its optimizer or a loss's state.
    modules = {name.partition(".")[0] for name in expected} | {"classification_head"}
    for name in tensors.keys() - expected.keys():
        if name.partition(".")[0] in modules:
            raise _create_mismatch_error(prefix + name, "is not in the network")
    return {name: tensors[name] for name in expected}


def _load_pickled_tensors(path: Path) -> Any:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise any exception
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({error})"
        raise InputError(
            f"{path} cannot be read as plain tensors{cause}, and ftu runs no code from a "
            "checkpoint; save model.state_dict() alone, with torch.save or as .safetensors"
        ) from error


def _find_tensors(value: object, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and name:
        yield name.removesuffix(".").replace("_orig_mod.", ""), value  # from torch.compile
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find_tensors(item, f"{name}{key}.")


def _find_prefix(stored: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str:
    """Return the prefix, such as `state_dict.model.`, under which most names match."""
    counts = Counter[str]()
    for name in stored:
        for start in (0, *(index + 1 for index, char in enumerate(name) if char == ".")):
            counts[name[:start]] += name[start:] in expected
    max_count = max(counts.values())
    best, *tied = (prefix for prefix, count in counts.items() if count == max_count)
    if tied and counts[best] == len(expected):
        raise InputError(
            f"it holds several networks; choose one with --prefix: "
            f"{format_truncated_list([best, *tied])}"
        )
    return best


def _create_mismatch_error(name: str, cause: str) -> InputError:
    hint = next((hint for part, hint in _HINTS.items() if part in name), "[model]")
    return InputError(f"the tensor {name} {cause}; check {hint}")
