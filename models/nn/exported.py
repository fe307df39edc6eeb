"""A torch module as data: a list of ATen's core operators, which compute and do nothing else.

`torch.export.load` is not used, since a file can make it run Python.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adloom.schemas.errors import AdloomError

BLOCK = 128  # rows go through so many at a time, so that a row's bits do not depend on their number
_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


class AtenCall(msgspec.Struct, frozen=True, array_like=True):
    """One operator. An argument is plain JSON, or {"value": NAME}, {"torch": NAME} or {"float": TEXT}."""

    name: str
    operator: str
    arguments: list[Any]
    keywords: dict[str, Any]


class AtenGraph(msgspec.Struct, frozen=True):
    """The names of the inputs, the stored tensor behind each other name, the steps and the result."""

    inputs: list[str]
    tensors: dict[str, str]
    steps: list[AtenCall]
    output: str


class Exported(nn.Module):
    """A program with its tensors, which have the names that they had in the module."""

    def __init__(self, program: AtenGraph, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.program = program
        for step in program.steps:
            _operator(step.operator)
        for path, tensor in tensors.items():
            *parents, name = path.split(".")
            holder: nn.Module = self
            for parent in parents:
                if parent not in holder._modules:
                    holder.add_module(parent, nn.Module())
                holder = holder.get_submodule(parent)
            holder.register_buffer(name, tensor.detach().clone())

    @property
    def is_static(self) -> bool:
        """Whether no step can need a tensor's values on the host, so that a CUDA graph can record it."""
        names = {step.operator for step in self.program.steps}
        if "aten.index_put.default" in names:  # it counts a mask on the host, and no tag says so
            return False
        tags = (tag for name in names for tag in getattr(_operator(name), "tags", ()))
        return {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(tags)

    def forward(self, *inputs: Tensor) -> Tensor:
        rows = len(inputs[0])
        blocks = (F.pad(each, (0, 0, 0, 0, 0, -rows % BLOCK)).split(BLOCK) for each in inputs)
        return torch.cat([self._run(block) for block in zip(*blocks, strict=True)])[:rows]

    def _run(self, inputs: Sequence[Tensor]) -> Tensor:
        program, device = self.program, inputs[0].device
        values = {name: self.get_buffer(path) for name, path in program.tensors.items()}
        values |= zip(program.inputs, inputs, strict=True)

        def read(argument: Any) -> Any:
            match argument:
                case list():
                    return list(map(read, argument))
                case {"value": name}:
                    return values[name]
                case {"float": text}:
                    return float(text)
                case {"torch": "device"}:
                    return device
                case {"torch": name} if isinstance(vars(torch).get(name), _CONSTANTS):
                    return vars(torch)[name]
            return argument

        for step in program.steps:
            keywords = {name: read(each) for name, each in step.keywords.items()}
            values[step.name] = _operator(step.operator)(*read(step.arguments), **keywords)
        return values[program.output]


def export(module: nn.Module, shapes: Sequence[tuple[int, int]]) -> Exported:
    """A module in evaluation mode, whose inputs have a row of each of these shapes."""
    inputs = tuple(torch.zeros(BLOCK, *shape) for shape in shapes)
    with torch.no_grad():
        traced = torch.export.export(module.cpu().eval(), inputs).run_decompositions()
    signature = traced.graph_signature
    if len(signature.output_specs) != 1:
        raise AdloomError("it must return one tensor, and change nothing as it does")
    steps = [
        AtenCall(
            node.name,
            "getitem" if node.target is operator.getitem else str(node.target),
            _written(node.args),
            {name: _written(each) for name, each in node.kwargs.items()},
        )
        for node in traced.graph.nodes
        if node.op == "call_function" and node.users
    ]
    paths = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    program = AtenGraph(list(map(str, signature.user_inputs)), paths, steps, str(signature.user_outputs[0]))
    constants = {path: each for path, each in traced.constants.items() if isinstance(each, Tensor)}
    return Exported(program, constants | module.state_dict())


def _written(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_written, argument))
    if isinstance(argument, torch.fx.Node):
        return {"value": argument.name}
    if isinstance(argument, float):  # JSON has no infinity
        return {"float": repr(argument)}
    if isinstance(argument, torch.device):
        return {"torch": "device"}
    if isinstance(argument, _CONSTANTS):
        return {"torch": str(argument).removeprefix("torch.")}
    return argument


_operators: dict[str, Callable[..., Any]] = {"getitem": operator.getitem}


def _operator(name: str) -> Callable[..., Any]:
    if name not in _operators:
        library, _, rest = name.partition(".")
        packet, _, overload = rest.partition(".")
        found: Any = getattr(getattr(torch.ops.aten, packet, None), overload, None)
        tags = getattr(found, "tags", ()) if library == "aten" else ()
        if torch.Tag.nondeterministic_seeded in tags:
            raise AdloomError(f"it draws random numbers when it serves ({name})")
        if not {torch.Tag.core, torch.Tag.pointwise, torch.Tag.reduction}.intersection(tags):
            raise AdloomError(f"it uses {name}, which is not among ATen's core operators")
        _operators[name] = found
    return _operators[name]
