"""Device selection and out-of-memory detection, with mocked CUDA devices."""

import pytest
import torch

from daunet import DaunetError, devices


@pytest.fixture
def capabilities(monkeypatch):
    """The compute capability of each mocked CUDA device, or the error that querying it raises."""
    values = []

    def get_capability(device):
        value = values[getattr(device, "index", device)]
        if isinstance(value, Exception):
            raise value
        return value

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(values))
    monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "compute_90"])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return values


@pytest.mark.parametrize(("capability", "reason"), [((7, 0), "sm_70"), (RuntimeError("driver is too old"), "too old")])
def test_unusable_gpu_falls_back_to_cpu_unless_named(capabilities, caplog, capability, reason):
    capabilities.append(capability)
    assert devices.select_device() == torch.device("cpu")
    assert reason in caplog.text
    with pytest.raises(DaunetError, match=reason):
        devices.select_device("cuda")


def test_each_gpu_is_checked_separately(capabilities):
    capabilities += [(6, 1), (7, 5), (8, 9), (12, 0)]
    usable_devices = devices.list_usable_devices()
    assert [device.index for device in usable_devices] == [1, 2, 3]
    assert list(map(devices.get_autocast_dtype, usable_devices)) == [torch.float16, torch.bfloat16, torch.bfloat16]


def test_out_of_memory_is_recognised_on_every_device():
    with pytest.raises(RuntimeError) as cpu_error:
        torch.empty(2**58)
    errors = [cpu_error.value, MemoryError(), torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")]
    assert all(map(devices.is_out_of_memory, errors))
    assert not devices.is_out_of_memory(RuntimeError("size mismatch"))
