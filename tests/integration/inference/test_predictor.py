"""`Predictor` with a trained model: resampling, postprocessing, quality flags and the default model."""

import logging
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch

from daunet import DaunetError, Predictor
from daunet.evaluation import compute_dice
from daunet.imaging import Volume
from daunet.inference.model import Model
from daunet.planning.planner import CT_NORMALIZATION
from tests.helpers.models import rename_classes, swap_classes, update_card
from tests.helpers.spheres import generate_sphere_scan


@pytest.fixture
def model(trained_run):
    return Model.load(trained_run.model, torch.device("cpu"))


@pytest.fixture
def scan():
    return Volume(generate_sphere_scan(0)[0], np.eye(4))


def test_mask_is_resampled_to_the_input_grid(trained_run):
    image, label = (array.repeat(2, axis=0).repeat(3, axis=2) for array in generate_sphere_scan(7))
    assert compute_dice(Predictor.load(trained_run.model)(image, spacing=(1 / 2, 1, 1 / 3)) > 0, label > 0) > 0.9


def test_ensemble_matches_postprocessing_by_name(model, scan):
    two_spheres = [Volume(np.concatenate([scan.array] * 2), np.eye(4))]
    model = update_card(rename_classes(model, "shell", "core"), largest_component=(2,))
    swapped = update_card(swap_classes(model), largest_component=(1,))
    expected = Predictor([model]).segment(two_spheres).mask
    assert (expected != Predictor([update_card(model, largest_component=())]).segment(two_spheres).mask).any()
    np.testing.assert_array_equal(Predictor([model, swapped]).segment(two_spheres).mask, expected)


def test_hounsfield_model_rejects_or_flags_mr(model, scan):
    plan, statistics = model.card.plan, model.card.expectations.model_copy(update={"modalities": ()})
    preprocessing = plan.preprocessing.model_copy(update={"channels": (CT_NORMALIZATION,)})
    plan = plan.model_copy(update={"preprocessing": preprocessing})
    predictor = Predictor([update_card(model, plan=plan, expectations=statistics)])
    assert any("not in Hounsfield units" in text for text in predictor.segment([scan]).warnings)
    with pytest.raises(DaunetError, match="the header states MR"):
        predictor.segment([replace(scan, modality="MR")])


def test_mr_model_flags_ct(model, scan):
    predictor = Predictor([model])
    assert not predictor.segment([replace(scan, modality="MR")]).warnings
    assert predictor.segment([replace(scan, modality="CT")]).warnings == [
        "channel 0 is CT according to its header, but the model was trained on MR"
    ]
    hounsfield = np.where(scan.array > 150, scan.array - 200, -1000).astype(np.float32)
    assert any("appears to be CT" in text for text in predictor.segment([replace(scan, array=hounsfield)]).warnings)


def test_call_logs_quality_flags_as_warnings(model, scan, caplog):
    predictor = Predictor([model])
    predictor(scan.array, spacing=(1, 1, 1))
    assert not caplog.records
    predictor(nib.Nifti1Image(scan.array, np.diag([2.0, 2, 2, 1])))
    assert caplog.records
    assert {record.levelno for record in caplog.records} == {logging.WARNING}


def test_load_without_arguments_uses_the_default_model(trained_run, sphere_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("DAUNET_WORKSPACE", str(sphere_dataset / "workspace"))
    assert Predictor.load().channels == 1
    monkeypatch.setenv("DAUNET_WORKSPACE", str(tmp_path))
    with pytest.raises(DaunetError, match="No training has finished"):
        Predictor.load()
