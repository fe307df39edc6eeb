"""The registers and spills that ptxas gives each kernel for A100 and H100. It needs no GPU."""

import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from adloom.operators.index.gpu import rounds
from adloom.operators.index.gpu.scanner import compile_kernels
from benchmarks.harness import parser, report

_TYPES = {"float32": "fp32", "int64": "i64", "int32": "i32", "int16": "i16", "int8": "i8", "uint8": "u8"}


class Compiled(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int  # its stack, which nothing else uses
    shared_bytes: int
    ptx: str


def compiled_kernels(dim: int, experts: int, capability: int) -> dict[str, Compiled]:
    found = {}

    def build(kernel: Any, _: Any, *arguments: Any, **constants: int) -> None:
        options = {name: constants.pop(name) for name in list(constants) if name not in kernel.arg_names}
        types = [
            "*" + _TYPES[str(each.dtype).removeprefix("torch.")] if torch.is_tensor(each) else "i32"
            for each in arguments
        ]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(types) if name[0] == "*"}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        built = triton.compile(source, GPUTarget("cuda", capability, 32), rounds.OPTIONS | options)
        found[kernel.__name__] = Compiled(
            *_resources(built.asm["cubin"]), built.metadata.shared, built.asm["ptx"]
        )

    with patch.object(rounds, "launch", build):
        compile_kernels.__wrapped__(dim, experts, "cpu")
    return found


def _resources(cubin: bytes) -> tuple[int, int]:
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        used = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return int(used[1]), int(used[2])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--dim", type=int, default=64)
    arguments.add_argument("--experts", type=int, default=4)
    options = arguments.parse_args()
    figures: dict[str, Any] = {"triton": triton.__version__}
    for capability in (80, 90):
        for name, kernel in compiled_kernels(options.dim, options.experts, capability).items():
            figures[f"sm_{capability}_{name}"] = dict(zip(kernel._fields[:3], kernel, strict=False))
    report(figures, {}, options.json)


if __name__ == "__main__":
    main()
