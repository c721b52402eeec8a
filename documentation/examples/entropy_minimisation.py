"""Entropy minimisation (Vu et al. 2019): learn the source's labels, and be decisive on the target."""

from dataclasses import dataclass

from torch import Tensor

from daunet import Access, BaseTrainer, Step


class EntropyMinimisation(BaseTrainer):
    reads_target = Access.IMAGES

    @dataclass(frozen=True)
    class Settings(BaseTrainer.Settings):
        source_share: float = 0.5
        weight: float = 0.1

    def loss(self, step: Step) -> Tensor:
        probabilities = self.predict(step.target.image)
        entropy = -(probabilities * probabilities.clamp(min=1e-6).log()).sum(dim=1).mean()
        step.log(entropy=entropy)
        return self.supervised(step.source) + self.settings.weight * entropy
