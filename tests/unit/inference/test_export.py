import json

import numpy as np
import onnxruntime
import pytest
import torch

import daunet
from daunet import DaunetError
from daunet.inference.model import MODEL_FILE
from tests.helpers.models import build_untrained_model


@pytest.fixture
def model(tmp_path):
    """An untrained model, saved in `tmp_path` as in a run directory."""
    model = build_untrained_model()
    model.save(tmp_path / MODEL_FILE)
    return model


def test_onnx_probabilities_match_pytorch(model, tmp_path):
    session = onnxruntime.InferenceSession(daunet.export(tmp_path, tmp_path / "model.onnx"))
    patch_size = json.loads(session.get_modelmeta().custom_metadata_map["daunet"])["plan"]["patch_size"]
    image = torch.rand(3, 1, *patch_size)
    expected = model.networks[0](image).softmax(dim=1).detach()
    np.testing.assert_allclose(session.run(None, {"image": image.numpy()})[0], expected, atol=1e-3)


def test_export_does_not_overwrite_an_untracked_file(model, tmp_path):
    (tmp_path / "model.onnx").write_text("another network")
    with pytest.raises(DaunetError, match="did not write it"):
        daunet.export(tmp_path / MODEL_FILE, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_text() == "another network"
