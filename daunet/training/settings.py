"""The settings that every trainer has, with their defaults, and the parsing of `--set name=value`.

A trainer changes defaults in its own `Settings` subclass. runs/config.py overrides these with the recipe's values and
then with the user's. The field names are the released setting names.
"""

import inspect
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, make_dataclass
from dataclasses import Field as DataclassField
from typing import Annotated, Any, ClassVar, Literal, get_origin, get_type_hints

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from daunet.errors import DaunetError, match_name
from daunet.storage import format_validation_error

Fraction = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class SamplingSettings:
    """Patch sampling and augmentation. A run's source model is trained with the same values.

    Attributes:
        foreground_share: The probability that a labelled patch is centred on a voxel of a random foreground class.
        augment: False disables every augmentation below.
        intensity_augmentation: Multiplies the probability of each intensity transform.
        mirror: Flip left and right with probability 0.5, if the labels are symmetric.
        warp_probability: The probability of a random affine transform, per patch.
        rotation_degrees: The largest rotation about each axis.
        scaling: The zoom factor is uniform in [1 - scaling, 1 + scaling].
        shift: The largest translation, as a fraction of the patch size.
    """

    foreground_share: Fraction = 0.5
    augment: bool = True
    intensity_augmentation: NonNegativeFloat = 1.0
    mirror: bool = True
    warp_probability: Fraction = 0.2
    rotation_degrees: NonNegativeFloat = 20.0
    scaling: FractionBelowOne = 0.2
    shift: FractionBelowOne = 0.0


@dataclass(frozen=True)
class Settings(SamplingSettings):
    """Optimisation and budget.

    Attributes:
        loss: The segmentation loss of `BaseTrainer.criterion`.
        learning_rate: The base learning rate of the U-Net. It does not depend on the plan or the batch size.
        schedule: Scales every base learning rate over the run; see `compute_lr_factor` in optimization.py.
        schedule_span: The schedule's time constant, as a fraction of the budget.
        source_share: The fraction of the budget that first trains a Baseline, from which this trainer starts.
        epochs: Without a budget, the number of passes over the source. With one, an epoch is 1 / epochs of it.
        patience: Stop early after this many epochs without a lower validation loss.
    """

    loss: Literal["dice_cross_entropy", "dice", "cross_entropy"] = "dice_cross_entropy"
    optimiser: Literal["muon", "adam", "sgd"] = "muon"
    learning_rate: NonNegativeFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["linear", "constant", "halving", "ramp_cosine", "inverse"] = "linear"
    schedule_span: Annotated[float, Field(gt=0, le=1)] = 0.6
    source_share: FractionBelowOne = 0.0
    epochs: PositiveInt | None = None
    patience: PositiveInt | None = None


def parse_settings[T: Settings](settings_class: type[T], overrides: Mapping[str, Any]) -> T:
    """Return an instance of `settings_class` with its defaults replaced by `overrides`.

    Names are case-insensitive. Strings are converted to the field's type: commas separate the items of a tuple, and
    "none" is None. An unknown name or an invalid value raises a DaunetError.
    """
    settings_class = _add_missing_fields(settings_class)
    defaults = {setting.name: setting.default for setting in fields(settings_class)}
    values = {match_name("setting", name, defaults): value for name, value in overrides.items()}
    for name, value in values.items():
        if isinstance(value, str) and isinstance(defaults[name], tuple):
            values[name] = value.strip("[]()").split(",")
        elif isinstance(value, str) and value.lower() == "none" and not isinstance(defaults[name], str):
            values[name] = None
    try:
        settings = TypeAdapter(settings_class).validate_python(values)
        # The common settings' ranges also hold for a subclass's defaults, and for fields that it annotates again.
        numbers = {n: value for n in vars(Settings()) if isinstance(value := getattr(settings, n), int | float)}
        TypeAdapter(Settings).validate_python(numbers)
    except ValidationError as error:
        raise DaunetError(f"Invalid setting {format_validation_error(error)}.") from None
    if settings.patience and not settings.epochs:
        raise DaunetError(f"patience={settings.patience} counts epochs, but epochs is none. Set epochs too.")
    return settings


def _add_missing_fields[T: Settings](cls: type[T]) -> type[T]:
    """Return `cls`, or a subclass with a field for each attribute that lacks `@dataclass` or an annotation."""
    if not (isinstance(cls, type) and issubclass(cls, Settings)):
        raise DaunetError(f"A trainer's Settings must be a subclass of BaseTrainer.Settings, but it is {cls!r}.")
    annotations = get_type_hints(cls, include_extras=True)
    field_defaults = {setting.name: setting.default for setting in fields(cls)}
    missing = []
    for name in dict.fromkeys([*annotations, *dir(cls)]):
        default, annotation = getattr(cls, name, MISSING), annotations.get(name)
        is_member = callable(default) or inspect.isdatadescriptor(default) or inspect.ismethoddescriptor(default)
        is_field = name in field_defaults and (field_defaults[name] is default or field_defaults[name] is MISSING)
        if name.startswith("_") or is_member or is_field or ClassVar in (annotation, get_origin(annotation)):
            continue
        if annotation is None and not isinstance(default, bool | int | float | str):
            raise DaunetError(f"Annotate the type of {cls.__qualname__}.{name}, as in 'weight: float = 0.1'.")
        annotation = annotation or (int | float if type(default) is int else type(default))
        missing.append((name, annotation, default if isinstance(default, DataclassField) else field(default=default)))
    return make_dataclass(cls.__name__, missing, bases=(cls,), frozen=True, kw_only=True) if missing else cls
