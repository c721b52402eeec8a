"""Parsing and validating trainer settings."""

from dataclasses import dataclass

import pytest

from daunet import BaseTrainer, DaunetError
from daunet.trainers.adversarial import Adversarial
from daunet.training.settings import parse_settings


def test_settings_are_parsed_from_strings():
    settings = parse_settings(Adversarial.Settings, {"taps": "4,-1,output", "PSI": "1e-1", "augment": "false"})
    assert (settings.taps, settings.psi, settings.augment) == ((4, -1, "output"), 0.1, False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"lr": "1"}, "learning_rate"), ({"psi": "big"}, "psi"), ({"source_share": "1"}, "less than 1")],
)
def test_invalid_setting_is_named_in_error(overrides, message):
    with pytest.raises(DaunetError, match=message):
        parse_settings(Adversarial.Settings, overrides)


class UndecoratedSettings(BaseTrainer.Settings):
    learning_rate: float = 0.5
    mirror = False
    weight = 1


@dataclass(frozen=True)
class UnannotatedSettings(BaseTrainer.Settings):
    learning_rate = 0.5
    mirror = False
    weight: float = 1


@dataclass(frozen=True)
class InheritedSettings(UndecoratedSettings):
    pass


@pytest.mark.parametrize("settings_class", [UndecoratedSettings, UnannotatedSettings, InheritedSettings])
def test_settings_take_effect_without_decorator_or_annotation(settings_class):
    settings = parse_settings(settings_class, {"weight": "0.25"})
    assert (settings.learning_rate, settings.mirror, settings.weight) == (0.5, False, 0.25)
    assert parse_settings(settings_class, {"mirror": "true"}).mirror is True


def test_common_range_holds_for_field_annotated_again():
    @dataclass(frozen=True)
    class Settings(BaseTrainer.Settings):
        source_share: float = 0.5

    with pytest.raises(DaunetError, match=r"source_share.*less than 1"):
        parse_settings(Settings, {"source_share": 1.5})
