"""Trainers for test_distributed.py: one records the batches of each rank, and one replays them as a single batch."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import distributed

from daunet import BaseTrainer


class RecordingTrainer(BaseTrainer):
    @dataclass(frozen=True)
    class Settings(BaseTrainer.Settings):
        batch_directory: str = ""

    def get_batch_file(self, step, rank):
        return Path(self.settings.batch_directory, f"step{step.number}_rank{rank}.pt")

    def get_batch(self, step):
        torch.save((step.source.image, step.source.label), self.get_batch_file(step, distributed.get_rank()))
        return step.source.image, step.source.label

    def loss(self, step):
        image, label = self.get_batch(step)
        with torch.autocast("cpu", enabled=False):  # bfloat16 rounding would exceed the tolerance
            return self.criterion(self.network(image), label)


class ReplayTrainer(RecordingTrainer):
    def get_batch(self, step):
        images, labels = zip(*(torch.load(self.get_batch_file(step, rank)) for rank in range(2)), strict=True)
        return torch.cat(images), torch.cat(labels)
