"""Operations on lanes that only the index needs."""

from typing import Any

from llvmlite import ir
from numba import types

from adloom.kernels.llvm import I32, Typed, intrinsic, shuffle


@intrinsic
def where_at_least(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Typed:
    """`then` in the lanes where `left >= right`, and `otherwise` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", args[0], args[1]), args[2], args[3])

    return then(left, right, then, otherwise), generate


@intrinsic
def total(typing: Any, lanes: Any) -> Typed:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        while (half := sums.type.count // 2) >= 1:
            nothing = sums.type(ir.Undefined)
            low, high = (shuffle(builder, sums, nothing, list(range(at, at + half))) for at in (0, half))
            sums = builder.fadd(low, high)
        return builder.extract_element(sums, I32(0))

    return types.float32(lanes), generate
