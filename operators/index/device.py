"""Which device `device = "auto"` means, and what a GPU's errors do."""

import ctypes
import logging
import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import TypeVar

from adloom.schemas.errors import AdloomError

T = TypeVar("T")

_OLDEST = (8, 0)  # the compute capability for which Triton builds the scan's int8 products
_LEAST_FREE_BYTES = 1 << 30

# Devices that no setting names, and that are taken with no check.
UNTRIED = "cuda:0"
INTERPRETED = "cpu:0"  # the host, as a device for the GPU's code in Triton's interpreter

log = logging.getLogger(__name__)


@cache
def resolve_device(wanted: str) -> str:
    """A GPU is used only once it has given the reference's results."""
    if wanted in ("cpu", UNTRIED, INTERPRETED):
        return wanted
    if wanted == "auto" and not has_driver():
        return "cpu"
    if wanted == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        log.warning("TRITON_INTERPRET is set, so the GPU's code runs on the CPU, very slowly.")
        return INTERPRETED
    if (problem := _gpu_problem()) is None:
        return "cuda"
    if wanted == "cuda":
        raise AdloomError(f'device is "cuda", but {problem}; mend that, or use "cpu".')
    log.warning("Serving from the CPU, since %s.", problem)
    return "cpu"


def has_driver() -> bool:
    """Looking for it first spares a machine without one the seconds that torch takes to import."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def fault_of(device: str) -> str | None:
    """After some errors, such as an illegal address, a GPU gives this process nothing but that error."""
    if not device.startswith("cuda"):
        return None
    import torch

    try:
        torch.cuda.current_stream().synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def with_room(load: Callable[[str], T], device: str) -> T:
    """What `load` puts on the device, or on the CPU if that is a full GPU."""
    if device != "cpu":
        import torch

        try:
            return load(device)
        except torch.OutOfMemoryError as error:
            log.warning("A model runs on the CPU, since the GPU has no room for it: %s", str(error))
    return load("cpu")


def _gpu_problem() -> str | None:
    import torch

    if not torch.cuda.is_available() or find_spec("triton") is None:
        return "no NVIDIA GPU works with torch and Triton here"
    try:
        if (held := torch.cuda.get_device_capability()) < _OLDEST:
            return f"the GPU is too old: its compute capability is {held[0]}.{held[1]}, and 8.0 is needed"
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
            return "Triton needs a C compiler for the GPU, and finds no gcc, clang or $CC"
        if (free := torch.cuda.mem_get_info()[0]) < _LEAST_FREE_BYTES:
            return f"the GPU has too little free memory: {free >> 20} MiB, and 1024 are needed"
        from adloom.operators.index import gpu_trial

        return (part := gpu_trial.wrong_part(UNTRIED)) and f"the GPU gave a wrong result in a trial {part}"
    except Exception as error:  # drivers and compilers fail in many ways, and each means the same here
        return f"a trial on the GPU failed ({type(error).__name__}: {error})"
