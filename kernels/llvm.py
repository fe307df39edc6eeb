"""Writing LLVM instructions, for what Numba has no way to say."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, extending, types
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: a signature and a code generator

intrinsic: Callable[[Callable[..., Typed]], Any] = extending.intrinsic


def cpu_features() -> set[str]:
    """What Numba compiles for, such as "avx2"."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


def floats(width: int) -> Any:
    return ir.VectorType(ir.FloatType(), width)


def call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(order))(order))


def repeat(builder: Any, scalar: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, first, first, [0] * count)


def advance(builder: Any, pointer: Any, count: Any, item: Any = I8) -> Any:
    """The address `count` items past `pointer`."""
    count = I64(count) if isinstance(count, int) else count
    return builder.gep(builder.bitcast(pointer, item.as_pointer()), [count])


def read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any = 0) -> Any:
    """The address of a contiguous array's item, by flat index. A pointer may stand for the array."""
    is_pointer = isinstance(array_type, types.CPointer)
    data = array if is_pointer else context.make_array(array_type)(context, builder, array).data
    return advance(builder, data, index, context.get_data_type(array_type.dtype))
