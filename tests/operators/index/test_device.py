"""The choice of device, with stand-ins for what torch says of a GPU."""

from types import SimpleNamespace

import pytest
import torch

from adloom.operators.index import device, gpu_trial, resolve_device
from adloom.operators.state import State
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions, ReleaseNumbers
from adloom.schemas.requests import check_request
from adloom.schemas.settings import Settings
from adloom.streams.worker.replica import Replica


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


def test_a_model_that_has_no_room_on_the_gpu_is_loaded_on_the_cpu(caplog):
    def load(where):
        if where == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return where

    assert [device.with_room(load, each) for each in ("cuda:0", "cpu")] == [
        "cuda:0",
        "cpu",
    ] and not caplog.text
    assert device.with_room(load, "cuda") == "cpu" and "no room" in caplog.text


@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_replica_gives_up_only_on_a_gpu_that_fails_again(monkeypatch, is_lasting):
    stream = SimpleNamespace(synchronize=fail if is_lasting else lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr("adloom.streams.worker.replica.answer", fail)
    replica = Replica(State(settings := Settings(device="cpu")), Positions(), ReleaseNumbers())
    replica.state.index.device = "cuda"
    (answer,) = replica.answer([check_request({}, "r", settings.attributes, 10)])
    assert answer.result.status == "error"
    assert "no kernel image" in str(replica.failure) if is_lasting else replica.failure is None
