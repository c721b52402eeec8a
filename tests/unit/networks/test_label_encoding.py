import torch

from daunet.networks.label_encoding import LabelEncoder
from tests.helpers.recipe_networks import TISSUE_LABELS


def test_region_encoding_round_trips():
    regions = {"whole": (1, 2, 3), "core": (2, 3), "centre": (3,)}
    labels = TISSUE_LABELS.model_copy(update={"regions": regions, "region_classes": (1, 2, 3)})
    label_encoder, class_map = LabelEncoder.from_labels(labels, sigmoid=False), torch.tensor([[0, 1, 2, 3]]).byte()
    assert label_encoder.encode_targets(class_map)[0].int().tolist() == [[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]]
    assert label_encoder.decode_classes(label_encoder.encode_targets(class_map).float()).equal(class_map)
