import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from daunet.inference.sliding_window import run_sliding_window

SHAPES = st.tuples(*[st.integers(1, 14)] * 3)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(SHAPES, SHAPES, st.integers(1, 5))
def test_voxelwise_function_is_invariant_to_tiling(shape, window, batch_size):
    def predict(tiles):
        return torch.cat([tiles, tiles.sum(dim=1, keepdim=True) + 1], dim=1)

    image = torch.rand(2, *shape)
    planes = list(run_sliding_window(image, predict, window, 3, batch_size))
    torch.testing.assert_close(torch.stack(planes, dim=1), predict(image[None])[0])


def test_overlapping_tiles_are_blended_with_gaussian_weights():
    def repeat_first_voxel(tiles):
        return tiles[:, :, :1].expand_as(tiles)

    image = torch.arange(12.0).view(1, 12, 1, 1)  # two tiles, which predict 0 and 4
    blended = torch.stack(list(run_sliding_window(image, repeat_first_voxel, (8, 1, 1), 1, 1))).flatten()
    first_weight, second_weight = torch.exp(-0.5 * (torch.tensor([1.5, 2.5]) / (8 / 6)) ** 2)
    assert blended[5] == pytest.approx(4 * second_weight / (first_weight + second_weight))
    assert blended[[3, 8]].tolist() == pytest.approx([0, 4])
