"""The nnU-Net and MONAI measurements of against_nnunet.py. It runs in their environment, which has no daunet."""

import math
import os
import time
import timeit
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

WARM_UP_STEPS = 2


def save_untrained_model(dataset: str) -> None:
    """Save a checkpoint with initial weights where nnUNetv2_predict looks for it."""
    _start_trainer(dataset).on_train_end()


def measure_training_step(dataset: str, steps: int) -> dict[str, float]:
    trainer = _start_trainer(dataset)
    durations = [_time_step(trainer) for _ in range(WARM_UP_STEPS + steps)]
    trainer.disable_checkpointing = True
    trainer.on_train_end()
    return {"seconds": fmean(durations[WARM_UP_STEPS:])}


def train(dataset: str, minutes: float) -> dict[str, float]:
    """Run nnU-Net's training steps for `minutes`, with its learning rate schedule scaled to them and no validation."""
    trainer, seconds, steps = _start_trainer(dataset), 0.0, 0
    while seconds < 60 * minutes:
        trainer.lr_scheduler.step(math.floor(trainer.num_epochs * seconds / (60 * minutes)))
        seconds, steps = seconds + _time_step(trainer), steps + 1
    trainer.on_train_end()
    return {"seconds": seconds, "steps": steps}


def measure_hd95(pair: str) -> dict[str, float]:
    """MONAI's HD95 of three classes, from one-hot tensors that are built before the timing."""
    from monai.metrics import compute_hausdorff_distance

    masks = [np.load(pair)[name] for name in ("prediction", "reference")]
    one_hot = [torch.from_numpy(np.stack([mask == value for value in (1, 2, 3)]))[None] for mask in masks]

    def compute_hd95() -> None:
        compute_hausdorff_distance(*one_hot, include_background=True, percentile=95, spacing=[1.0, 1.0, 1.0])

    return {"seconds": median(timeit.repeat(compute_hd95, number=1, repeat=3))}


def _start_trainer(dataset: str) -> Any:
    from nnunetv2.run.run_training import get_trainer_from_args

    cores = int(os.environ["nnUNet_def_n_proc"])  # noqa: SIM112
    torch.set_num_threads(cores)
    os.environ.update(nnUNet_n_proc_DA=str(cores // 4))  # on a few cores, data workers would slow the network
    trainer = get_trainer_from_args(dataset, "3d_fullres", "all", device=torch.device("cpu"))
    trainer.plot_network_architecture = lambda: None
    trainer.on_train_start()
    trainer.network.train()
    return trainer


def _time_step(trainer: Any) -> float:
    started = time.perf_counter()
    trainer.train_step(next(trainer.dataloader_train))
    return time.perf_counter() - started
