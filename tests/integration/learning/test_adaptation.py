"""Each method beats both its source model and itself with adaptation switched off, on a generated shift."""

from dataclasses import dataclass, field, replace

import pytest

MAX_SHIFTED_SOURCE_DICE = 0.93  # measured with seeds 0 to 2: 0.77 to 0.91
SOURCE_MARGIN = 0.05  # the Dice by which every method must exceed the source model


@dataclass(frozen=True)
class Experiment:
    """A method's run from the shared source model.

    Attributes:
        control_margin: The Dice by which the run must exceed the control run, which has adaptation switched off.
        control_settings: The settings that switch adaptation off. A method without such a setting is adapted to the
            domain `control` instead, which has no shift, so that it still trains for as many steps.
    """

    target: str
    control_margin: float
    steps: int
    settings: dict = field(default_factory=dict)
    control_settings: dict | None = None
    target_labels: int = 0


NO_AUGMENTATION = {"augment": False}
# A short run needs higher learning rates than the defaults, and Unlearning needs its confusion update at every step.
UNLEARNING_SETTINGS = NO_AUGMENTATION | {"every": 1, "confusion_rate": 3e-3, "warm_up": 0.1}
# Pseudo-labels spread from the mildly shifted scans to the others, so those methods get the graded `contrast` shift.
EXPERIMENTS = {
    "FineTune": Experiment("stripes", 0.04, 50, NO_AUGMENTATION, target_labels=2),
    "FineTuneFirst": Experiment("stripes", 0.04, 50, NO_AUGMENTATION, target_labels=2),
    "FineTuneLast": Experiment("stripes", 0.04, 100, NO_AUGMENTATION, target_labels=2),
    "MeanTeacher": Experiment("contrast", 0.03, 100, {"learning_rate": 3e-3}, {"weight": 0}),
    "SelfTraining": Experiment("contrast", 0.015, 100, {"learning_rate": 3e-3}, {"confidence": 1}),
    "Unlearning": Experiment("stripes", 0.04, 80, UNLEARNING_SETTINGS, {"beta": 0}),
    "Adversarial": Experiment("stripes", 0.04, 100, NO_AUGMENTATION, {"max_lambda": 0}),
    "SourceFree": Experiment("stripes", 0.04, 100),
    "Auto": Experiment("stripes", 0.04, 100),
}


def assert_method_adapts(method, experiment, dataset, source_model):
    def train_and_score(domain, settings):
        options = {"steps": experiment.steps, "target_labels": experiment.target_labels, "start_from": source_model}
        model = dataset.train(method, "source", domain, settings=settings, **options)
        return dataset.compute_dice(model, experiment.target)

    source_dice = dataset.compute_dice(source_model, experiment.target)
    adapted_dice = train_and_score(experiment.target, experiment.settings)
    print(f"{method}: source model {source_dice:.3f}, adapted {adapted_dice:.3f}")
    assert adapted_dice >= source_dice + SOURCE_MARGIN, "No gain over the source model."
    if experiment.control_settings:
        control_dice = train_and_score(experiment.target, experiment.settings | experiment.control_settings)
    else:
        control_dice = train_and_score("control", experiment.settings)
    print(f"{method}: control {control_dice:.3f}")
    assert adapted_dice >= control_dice + experiment.control_margin, "No gain over the run without adaptation."


def test_source_model_fails_only_on_shifted_domains(shift_dataset, source_model):
    assert shift_dataset.compute_dice(source_model, "control") >= 0.98
    assert shift_dataset.compute_dice(source_model, "stripes") <= MAX_SHIFTED_SOURCE_DICE
    assert shift_dataset.compute_dice(source_model, "contrast") <= MAX_SHIFTED_SOURCE_DICE


@pytest.mark.parametrize("method", EXPERIMENTS)
def test_method_beats_source_model_and_control(method, shift_dataset, source_model):
    assert_method_adapts(method, EXPERIMENTS[method], shift_dataset, source_model)


@pytest.mark.parametrize("method", EXPERIMENTS)
def test_unchanged_model_fails(method, shift_dataset, source_model):
    """With every learning rate of the network at 0, the number of steps is irrelevant."""
    rates = {"learning_rate": 0} | ({"confusion_rate": 0} if method == "Unlearning" else {})
    experiment = replace(EXPERIMENTS[method], steps=4, settings=EXPERIMENTS[method].settings | rates)
    with pytest.raises(AssertionError, match="No gain over the source model"):
        assert_method_adapts(method, experiment, shift_dataset, source_model)
