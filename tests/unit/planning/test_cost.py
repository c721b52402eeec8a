import pytest

from daunet.planning.cost import TrainingCost
from tests.helpers.recipe_networks import build_recipe_network


@pytest.mark.parametrize("up", ["nearest", "linear", "transposed"])
@pytest.mark.parametrize("skip", ["add", "concatenate"])
def test_parameter_count_covers_the_convolutions_of_every_block(up, skip):
    network = build_recipe_network("cuxart2020", up=up, skip=skip)
    actual = sum(weight.numel() for block in network.blocks for weight in block.parameters() if weight.ndim > 1)
    cost = TrainingCost(network.plan.network, network.plan.patch_size, batch_size=2, channel_count=1, class_count=2)
    assert actual <= cost.parameter_count <= 1.02 * actual
