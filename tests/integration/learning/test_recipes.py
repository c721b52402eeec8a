"""Each recipe learns with its own loss, optimiser and schedule, on a network narrowed through an edited plan."""

import pytest

import daunet

# The recipe, trainer, steps, settings, and the Dice that the run must reach on the source's test scans.
RUNS = [
    ("saat2022", "Baseline", 200, {}, 0.65),
    ("saat2022", "MeanTeacher", 200, {}, 0.65),
    ("saat2022", "Unlearning", 150, {}, 0.65),
    ("cuxart2020", "Baseline", 100, {}, 0.85),
    # Block 6 and the dense discriminator need the full depth and patch size.
    ("cuxart2020", "Adversarial", 100, {"taps": (-1,), "classifier": "local"}, 0.85),
]
parametrize_runs = pytest.mark.parametrize(
    ("recipe", "trainer", "steps", "settings", "min_dice"), RUNS, ids=[f"{run[0]}-{run[1]}" for run in RUNS]
)


@parametrize_runs
def test_recipe_reaches_dice(recipe, trainer, steps, settings, min_dice, recipe_datasets):
    dataset = recipe_datasets[recipe]
    model = dataset.train(trainer, "source", "target", recipe=recipe, steps=steps, settings=settings)
    dice = dataset.compute_dice(model, "source")
    print(f"{recipe} {trainer}: {dice:.3f}")
    assert dice >= min_dice


@parametrize_runs
def test_unchanged_model_misses_dice(recipe, trainer, steps, settings, min_dice, recipe_datasets):
    dataset = recipe_datasets[recipe]
    rates = {"learning_rate": 0} | ({"confusion_rate": 0} if trainer == "Unlearning" else {})
    try:
        model = dataset.train(trainer, "source", "target", recipe=recipe, steps=2, settings=settings | rates)
    except daunet.DaunetError as error:  # the initial weights may predict only background, which scores 0
        assert "is empty" in str(error)
    else:
        assert dataset.compute_dice(model, "source") < min_dice
