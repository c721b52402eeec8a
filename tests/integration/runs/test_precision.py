"""bfloat16 on the CPU, which is emulated where the host lacks it."""

import numpy as np

import daunet
from tests.helpers.spheres import generate_sphere_scan


def test_bfloat16_training_and_prediction_agree_with_float32(workspace, trained_run, monkeypatch):
    image = generate_sphere_scan(0)[0]
    expected = daunet.Predictor.load(trained_run.model, device="cpu")(image, spacing=(1, 1, 1))
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    run = daunet.train("Spheres", "Baseline", "a", start_from=trained_run.model, steps=2, device="cpu")
    actual = daunet.Predictor.load(run.model, device="cpu")(image, spacing=(1, 1, 1))
    assert np.mean(actual == expected) > 0.98
    assert run.scores["a"].mean() > 0.9
