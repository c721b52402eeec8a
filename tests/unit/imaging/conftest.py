import numpy as np
import pytest


@pytest.fixture
def voxels():
    """An array with distinct values and distinct axis lengths, so that any flip or transposition is detected."""
    return np.arange(12 * 10 * 6, dtype=np.int16).reshape(12, 10, 6)
