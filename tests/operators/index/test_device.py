"""The choice of device, with stand-ins for what torch says of a GPU."""

import pytest
import torch

from adloom.operators.index import device, gpu_trial, resolve_device
from adloom.schemas.errors import AdloomError


@pytest.fixture(autouse=True)
def a_good_gpu(monkeypatch):
    monkeypatch.setattr(device, "has_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (70 << 30, 80 << 30))
    monkeypatch.setattr(device.shutil, "which", lambda name: name)
    monkeypatch.setattr(gpu_trial, "wrong_part", lambda _: None)
    resolve_device.cache_clear()
    yield
    resolve_device.cache_clear()


def fail(*_):
    raise RuntimeError("CUDA error: no kernel image")


@pytest.mark.parametrize(
    ("owner", "name", "answer", "reason"),
    [
        (torch.cuda, "is_available", lambda: False, "no NVIDIA GPU"),
        (torch.cuda, "get_device_capability", lambda: (7, 5), "too old: its compute capability is 7.5"),
        (torch.cuda, "mem_get_info", lambda: (200 << 20, 80 << 30), "too little free memory: 200 MiB"),
        (device.shutil, "which", lambda _: None, "needs a C compiler"),
        (gpu_trial, "wrong_part", lambda _: "scan", "wrong result in a trial scan"),
        (gpu_trial, "wrong_part", fail, "no kernel image"),
    ],
)
def test_auto_serves_from_the_cpu_and_cuda_stops(monkeypatch, caplog, owner, name, answer, reason):
    monkeypatch.setattr(owner, name, answer)
    assert [resolve_device("auto"), resolve_device("auto")] == ["cpu", "cpu"]
    assert caplog.text.count(reason) == 1
    with pytest.raises(AdloomError, match=reason):
        resolve_device("cuda")


def test_a_gpu_that_passes_is_used_and_a_machine_with_none_hears_nothing(monkeypatch, caplog):
    assert [resolve_device(wanted) for wanted in ("auto", "cuda", "cpu")] == ["cuda", "cuda", "cpu"]
    resolve_device.cache_clear()
    monkeypatch.setattr(device, "has_driver", lambda: False)
    assert (resolve_device("auto"), caplog.text) == ("cpu", "")
