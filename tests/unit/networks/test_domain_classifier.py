import pytest
import torch

from daunet.networks.domain_classifier import DomainClassifier
from tests.helpers.recipe_networks import build_recipe_network, count_parameters


def test_cuxart2020_discriminator_classifies_block_six():
    network = build_recipe_network("cuxart2020")
    features = network.features(torch.rand(1, 1, 40, 40, 32))
    assert [feature.shape[1] for feature in features] == [12, 24, 48, 96, 48, 24, 12]
    assert features[5].shape == (1, 24, 20, 20, 16)
    discriminator = DomainClassifier(network, [6], 2, "dense")
    conv_parameter_count = 27 * 24 * 100 + 3 * 27 * 100 * 100 + 4 * 100
    assert count_parameters(discriminator) == conv_parameter_count + (100 * 4 * 4 * 2 * 100 + 100) + (100 * 2 + 2)
    assert discriminator(features).shape == (1, 2, 1)


@pytest.mark.parametrize("reversal", [0.0, 3.0])
def test_gradient_reversal_scales_only_feature_gradients(reversal):
    network = build_recipe_network("cuxart2020")
    features, classifier = network.features(torch.rand(1, 1, 16, 16, 16)), DomainClassifier(network, [4, -1], 3)
    inputs = [features[-1], next(classifier.parameters())]
    unreversed, actual = (torch.autograd.grad(classifier(features, r).sum(), inputs) for r in (None, reversal))
    torch.testing.assert_close(actual, (-reversal * unreversed[0], unreversed[1]))
