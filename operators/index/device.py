"""Which device `device = "auto"` means."""

import ctypes
from functools import cache
from importlib.util import find_spec
from typing import Literal

from adloom.schemas.errors import AdloomError


def resolve_device(wanted: str) -> Literal["cpu", "cuda"]:
    if wanted != "cpu" and _has_gpu():
        return "cuda"
    if wanted == "cuda":
        raise AdloomError('device is "cuda", but no NVIDIA GPU works with torch and Triton here; use "cpu".')
    return "cpu"


@cache
def _has_gpu() -> bool:
    # Looking for the driver first spares a machine without one the seconds that torch takes to import.
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available() and find_spec("triton") is not None
