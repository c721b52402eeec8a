"""daunet.testing accepts every built-in trainer, and detects each kind of violation."""

from pathlib import Path

import nibabel as nib
import pytest
import torch

from daunet import Access, BaseTrainer, testing
from daunet.trainers.registry import BUILT_IN
from tests.helpers.engines import FAST_SETTINGS

EXAMPLE = Path(__file__).parents[3] / "documentation/examples/entropy_minimisation.py"
SETTINGS = FAST_SETTINGS | {"Unlearning": {"every": 2}}


@pytest.mark.parametrize("name", [*BUILT_IN, f"{EXAMPLE}:EntropyMinimisation"], ids=lambda name: name.split(":")[-1])
def test_trainer_passes_contract(name):
    testing.check_trainer(name, SETTINGS.get(name), steps=5)


class UndeclaredUpdateTrainer(BaseTrainer):
    def build(self):
        self.extra = torch.nn.Linear(1, 1).requires_grad_(False)

    def loss(self, step):
        self.extra.weight.data += 1
        return self.supervised(step.source)


class UnsavedStateTrainer(BaseTrainer):
    call_count = 0

    def loss(self, step):
        self.call_count += 1
        return self.supervised(step.source) ** self.call_count


class LabelLeakTrainer(BaseTrainer):
    reads_target = Access.IMAGES

    def loss(self, step):
        workspace = self.cohort.target[0].image_file.parents[3]
        label = nib.load(next(workspace.glob("raw/*/labelsTr/b0*"))).get_fdata()
        return self.supervised(step.source) + self.network.head.bias[0] * label[4:12, 4:12, 4:12].mean()


class RankDependentTrainer(BaseTrainer):
    def after_step(self, step):
        self.network.head.bias += step.source.image.mean()


@pytest.mark.parametrize(
    ("check", "trainer", "message"),
    [
        (testing.check_updates, UndeclaredUpdateTrainer, "does not declare.*extra.weight"),
        (testing.check_resuming, UnsavedStateTrainer, "Resuming"),
        (testing.check_label_leaks, LabelLeakTrainer, "leaked"),
        (testing.check_distributed, RankDependentTrainer, "Two ranks"),
    ],
)
def test_contract_check_detects_violation(tmp_path, check, trainer, message):
    with pytest.raises(AssertionError, match=message):
        check(testing.create_trial(trainer, {}, 3, tmp_path))
