"""The settings of a run: read from a preset or TOML file, overridden by key, and validated."""

import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ftu.errors import ErrorCollector, InputError, format_suggestion
from ftu.files import get_resource_directory
from ftu.names import parse_organ

PRESETS = get_resource_directory("configs")
HUB_PREFIX = "hf-hub:"  # the prefix of a Hugging Face model in model.weights
PREDICTION_SECTIONS = ("predict.", "postprocess.")  # they can change without training
STRIDE = 32  # smp's networks halve their input five times

Fraction = Annotated[float, Field(ge=0, le=1)]
SideLength = Annotated[int, Field(ge=STRIDE, le=8192)]
PixelSize = Annotated[float, Field(ge=0.1, le=50)]
OrganWeight = Annotated[int, Field(ge=1, le=100)]
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]
Organ = Annotated[str, AfterValidator(parse_organ)]
Organs = Annotated[
    tuple[Organ, ...],
    BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
]
Colour = tuple[float, float, float]
Arguments = dict[str, JsonValue]
Overrides = Mapping[str, Any] | Iterable[str]
"""Values by dotted key, or texts such as `train.lr=3e-4`."""


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Folds(ConfigSection):
    count: int = 5
    by_donor: bool = True
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _validate_count(self) -> Self:
        if self.count < 2:
            raise ValueError("folds.count must be 2 or more; to train one fold, pass --fold 0")
        return self


class Model(ConfigSection):
    architecture: Name = "unet"
    encoder: Name = "tu-efficientnet_b0"
    encoder_args: Arguments = {}
    args: Arguments = {}
    pretrained: bool = True
    weights: str = ""
    mean: Colour | None = None
    std: Colour | None = None
    freeze_encoder: bool = False
    decoder_channels: tuple[PositiveInt, ...] = (128, 64, 32, 16, 16)
    output_stride: Literal[1, 2, 4] = 1
    norm: Literal["batch", "group"] = "batch"
    single_output: bool = False
    output_organs: Organs = ()
    channels: Literal[1, 3] = 3
    channel_order: Literal["rgb", "bgr"] = "rgb"
    pixel_size: PixelSize = 4.0
    organ_zoom: dict[Organ, Annotated[float, Field(ge=0.1, le=10)]] = {}
    input_size: SideLength | None = None
    interpolation: Literal["area", "linear"] = "area"

    @model_validator(mode="after")
    def _validate_inputs_and_outputs(self) -> Self:
        if self.interpolation != "area" and not self.input_size:
            raise ValueError("model.interpolation applies only with model.input_size")
        if len(set(self.output_organs)) < len(self.output_organs):
            raise ValueError("model.output_organs names an organ twice")
        if self.organ_zoom and self.input_size:
            raise ValueError("model.input_size has no pixel size to zoom; set model.organ_zoom={}")
        return self

    @property
    def finest_pixel_size(self) -> float:
        return self.pixel_size / max([1, *self.organ_zoom.values()])

    def get_pixel_size(self, organ: str) -> float:
        """Return the microns per pixel at which the network sees `organ`."""
        return self.pixel_size / self.organ_zoom.get(organ, 1)


class Loss(BaseModel):
    """A loss's weight. The other keys are passed to the loss's factory."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)
    weight: float = Field(default=1.0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _parse_bare_weight(cls, value: object) -> object:
        return value if isinstance(value, Mapping | Loss) else {"weight": value}


class AuxiliaryOutput(ConfigSection):
    """The loss of a network's further output: a mask, or a classification of the organ."""

    weight: float = Field(default=0.1, ge=0)
    losses: dict[Name, Loss] = {}


class Transform(BaseModel):
    """A transform's name. The other keys are passed to its constructor."""

    model_config = ConfigDict(extra="allow", frozen=True)
    name: Name


class Train(ConfigSection):
    steps: PositiveInt = 500
    epochs: float | None = Field(default=None, gt=0, le=1e6)
    """If it is set, planning a run computes `steps` from it."""
    batch_size: PositiveInt = 12
    accumulate: PositiveInt = 1
    crop: SideLength = 128
    lr: float = Field(default=2e-3, gt=0)
    encoder_lr: float | None = Field(default=None, gt=0)
    layer_decay: float = Field(default=1.0, gt=0, le=1)
    optimizer: Name = "adamw"
    optimizer_args: Arguments = {}
    weight_decay: float = Field(default=0.01, ge=0)
    warmup: Fraction = 0.05
    decay: float = Field(default=1.0, gt=0, le=1)
    averaging: Fraction = 0.1
    dice_weight: float = Field(default=1.0, ge=0)
    losses: dict[Name, Loss] = {}
    auxiliary: tuple[AuxiliaryOutput, ...] = ()
    ignore_unlabelled: dict[Organ, Annotated[float, Field(gt=0, lt=1)]] = {}
    init_from: str = ""
    cached_views: int = Field(default=0, ge=0, le=1000)
    organs: Organs = ()
    extra_weight: float = Field(default=1.0, ge=0.01, le=100)
    exclude: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = ()
    cpu_processes: int = Field(default=1, ge=1, le=32)
    compile: bool = False
    gradient_checkpointing: bool = False
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _validate_losses(self) -> Self:
        if self.losses and self.dice_weight != 1:
            raise ValueError("train.losses replaces train.dice_weight; set only one of them")
        if self.losses and not any(loss.weight for loss in self.losses.values()):
            raise ValueError("train.losses needs a weight above 0")
        return self

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`: a linear warm-up, and a cosine decay at the end."""
        warmup = min((step + 1) / max(self.warmup * self.steps, 1), 1)
        decayed_steps = max(step - (1 - self.decay) * self.steps, 0)
        angle = math.pi * decayed_steps / (self.decay * self.steps)
        return self.lr * warmup * (1 + math.cos(angle)) / 2


class Augment(ConfigSection):
    organ_shares: tuple[OrganWeight, ...] = Field(default=(1,) * 5, min_length=5, max_length=5)
    on_ftu: Fraction = 0.5
    scale: float = Field(default=1.35, ge=1, le=4)
    stretch: float = Field(default=1.15, ge=1, le=2)
    restain: Fraction = 0.5
    density: float = Field(default=2.5, ge=1, le=5)
    colour: Fraction = 0.2
    blur: Fraction = 0.15
    sharpen: Fraction = 0.15
    cutmix: Fraction = 0
    transforms: tuple[Transform, ...] = ()


class Predict(ConfigSection):
    tile: SideLength = 1024
    overlap: float = Field(default=0.25, ge=0, le=0.75)
    flips: bool = True
    rotations: bool = False
    scales: tuple[Annotated[float, Field(ge=0.25, le=4)], ...] = Field(default=(1.0,), min_length=1)
    pad: int = Field(default=0, ge=0, le=512)
    split_units: bool = True
    min_unit_area: float = Field(default=800, ge=0)
    precision: Literal["auto", "fp32"] = "auto"
    threshold: float = Field(default=0.4, gt=0, lt=1)


class Step(BaseModel):
    """A post-processing step. The other keys are passed to its function."""

    model_config = ConfigDict(extra="allow", frozen=True)
    name: Name
    organs: Organs = ()
    """Empty for all organs."""
    plugin: str | None = None
    """The digest of the plugin that defines it. ftu fills this in."""


class Postprocess(ConfigSection):
    steps: tuple[Step, ...] = ()


class Adapt(ConfigSection):
    steps: int = Field(default=1200, ge=2)
    round_steps: PositiveInt = 300
    lr: float | None = Field(default=None, gt=0)
    pixel_size: PixelSize = 2.5
    target_share: float = Field(default=0.5, gt=0, lt=1)
    cutmix: Fraction = 0.25
    students: int = Field(default=1, ge=1, le=8)

    @property
    def round_ends(self) -> list[int]:
        """The step at which each round ends. There are at least two."""
        round_count = max(round(self.steps / self.round_steps), 2)
        return [
            self.steps * round_number // round_count for round_number in range(1, round_count + 1)
        ]


class Config(ConfigSection):
    folds: Folds = Folds()
    model: Model = Model()
    train: Train = Train()
    augment: Augment = Augment()
    predict: Predict = Predict()
    postprocess: Postprocess = Postprocess()
    adapt: Adapt = Adapt()

    def flatten_settings(self) -> dict[str, Any]:
        """Return every setting under its dotted key."""
        return _flatten_sections(self.model_dump())

    def apply_overrides(self, overrides: Overrides) -> "Config":
        return parse_config(_merge_settings(self.flatten_settings(), parse_overrides(overrides)))

    def resolve_epochs(self, slide_count: float) -> "Config":
        """Compute `train.steps` from `train.epochs`. An epoch is one crop for each slide."""
        if not (epochs := self.train.epochs):
            return self
        steps = math.ceil(epochs * slide_count / self.train.batch_size)
        return parse_config(self.flatten_settings() | {"train.steps": steps})

    def check_batch_split(self, process_count: int) -> None:
        """Require equal micro-batches, of at least 2 samples for batch normalisation."""
        settings, min_size = self.train, 2 if self.model.norm == "batch" else 1
        part_count = settings.accumulate * process_count
        if settings.batch_size % part_count or settings.batch_size < min_size * part_count:
            raise InputError(
                f"train.batch_size={settings.batch_size} does not split into {part_count} equal "
                f"parts of {min_size} or more (train.accumulate={settings.accumulate}, "
                f"processes: {process_count}); parts of 1 need model.norm=group"
            )

    def list_changes(self, previous: "Config") -> list[str]:
        old_values, new_values = previous.flatten_settings(), self.flatten_settings()
        return [
            f"{key} was {old_values[key]}, now {new_values[key]}"
            for key in new_values
            if old_values[key] != new_values[key]
        ]

    def __repr__(self) -> str:
        default = Config().flatten_settings()
        changed = (
            f"{key}={value!r}"
            for key, value in self.flatten_settings().items()
            if value != default[key]
        )
        return f"Config({', '.join(changed)})"


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load_config(
    source: str | Path | Config,
    overrides: Overrides = (),
    defaults: Mapping[str, Any] | None = None,
) -> Config:
    """Read a preset by name or a TOML file, then apply overrides such as `train.lr=3e-4`.

    `defaults` replaces the default values of keys that neither sets.
    """
    if isinstance(source, Config):
        return source.apply_overrides(overrides)
    path = PRESETS / f"{source}.toml" if source in list_presets() else Path(source)
    if not path.is_file():
        hint = format_suggestion(str(source), list_presets())
        raise InputError(f"{source} is neither a preset nor a file; {hint}")
    try:
        settings = _flatten_sections(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    return parse_config(_merge_settings(defaults or {}, settings, parse_overrides(overrides)))


def parse_config(settings: Mapping[str, Any]) -> Config:
    """Validate settings, nested or under dotted keys. Missing keys take their defaults."""
    defaults, errors = Config().flatten_settings(), ErrorCollector()
    sections: dict[str, dict[str, Any]] = {}
    for key, value in _flatten_sections(settings).items():
        section, name, *nested_keys = key.split(".") if "." in key else ("", key)
        if key in defaults:
            sections.setdefault(section, {})[name] = value
        elif isinstance(defaults.get(f"{section}.{name}"), dict):  # such as train.losses.focal
            sections[section] = _set_nested_value(
                sections.get(section), [name, *nested_keys], value
            )
        else:
            candidates = [candidate for candidate in defaults if candidate.endswith(f".{name}")]
            hint = (
                f"did you mean {candidates[0]!r}?"
                if candidates
                else format_suggestion(key, defaults)
            )
            errors.append(f"unknown config key {key!r}; {hint}")
    try:
        config = Config.model_validate(sections)
    except ValidationError as error:
        errors.extend(map(_format_validation_error, error.errors()))
    errors.raise_if_any()
    return config


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        pairs = _flatten_sections(overrides).items()
        return {key: str(value) if isinstance(value, Path) else value for key, value in pairs}
    return dict(map(_parse_override, [overrides] if isinstance(overrides, str) else overrides))


def parse_variations(vary: Mapping[str, Sequence[Any]] | Iterable[str]) -> dict[str, list[Any]]:
    """Parse strings such as `train.lr=1e-3,3e-3` to lists of values by key."""
    if isinstance(vary, Mapping):
        return {
            key: list(value) if isinstance(value, list | tuple | range) else [value]
            for key, value in vary.items()
        }
    variations: dict[str, list[Any]] = {}
    for text in [vary] if isinstance(vary, str) else vary:
        key, separator, values_text = text.partition("=")
        if not separator:
            raise InputError(f"--vary takes KEY=A,B, such as train.lr=1e-3,3e-3, not {text!r}")
        key, values = _parse_override(f"{key}=[{values_text}]")
        if isinstance(values, str):  # unquoted strings
            values = [_parse_override(f"{key}={token}")[1] for token in values_text.split(",")]
        variations.setdefault(key, []).extend(values)
    return variations


def _merge_settings(base: Mapping[str, Any], *layers: Mapping[str, Any]) -> dict[str, Any]:
    """Apply each layer in turn. One that sets `train.steps` removes an earlier `train.epochs`."""
    merged = dict(base)
    for layer in layers:
        if "train.steps" in layer and layer.get("train.epochs") is not None:
            raise InputError("set train.steps or train.epochs, but not both")
        merged |= ({"train.epochs": None} if "train.steps" in layer else {}) | dict(layer)
    return merged


def _set_nested_value(table: object, path: list[str], value: object) -> Any:
    if not path:
        return value
    entries = dict(table) if isinstance(table, Mapping) else {}
    return entries | {path[0]: _set_nested_value(entries.get(path[0]), path[1:], value)}


def _format_validation_error(details: Mapping[str, Any]) -> str:
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    return f"{'.'.join(map(str, details['loc']))} = {details['input']!r}: {details['msg']}"


def _parse_override(override: str) -> tuple[str, Any]:
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator:
        raise InputError(f"--set takes KEY=VALUE, such as train.lr=3e-4, not {override!r}")
    with suppress(tomllib.TOMLDecodeError):
        return key, tomllib.loads(f"value = {text}")["value"]
    return key, text  # an unquoted string: the shell removed its quotes


def _flatten_sections(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert sections to dotted keys. Nested tables, such as `train.losses`, are kept."""
    flattened: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = isinstance(value, Mapping) and "." not in key
        flattened |= (
            {f"{key}.{name}": value for name, value in value.items()}
            if is_section
            else {key: value}
        )
    return flattened
