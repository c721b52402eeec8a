"""The helper methods of BaseTrainer."""

import torch

from daunet import BaseTrainer, testing


def test_mean_dice_weights_structures_equally(tmp_path):
    trainer = testing.create_trial(BaseTrainer, {}, 1, tmp_path).build_engine().trainer
    common, rare = torch.tensor([[[1, 1, 0, 255]]]).numpy(), torch.tensor([[[1, 1, 2, 255]]]).numpy()
    prediction = torch.tensor([[[1, 1, 0, 1]]]).numpy()
    assert trainer.compute_mean_dice([(prediction, common)] * 3 + [(prediction, rare)]) == 0.5
