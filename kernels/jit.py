"""How every kernel is compiled, and what loops over bytes need from Numba."""

import inspect
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit, types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It cannot allocate, and so counts no references."""
    # Numba's cache goes by the name and watches one file, but a kernel has its helpers compiled into it.
    function.__qualname__ += f"_{_checksum(Path(inspect.getfile(function)).parent):08x}"
    return cast(Function, njit(cache=True, nogil=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compile a function into its compiled callers."""
    return cast(Function, njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def outlined(function: Function) -> Function:
    """A helper that stays a call, so that a large and seldom used one does not crowd its caller's loop."""
    return cast(Function, njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@cache
def _checksum(package: Path) -> int:
    files = (file for folder in (package, Path(__file__).parent) for file in sorted(folder.glob("*.py")))
    return zlib.crc32(b"".join(map(Path.read_bytes, files)))


def _word_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    start = arguments[0]
    if not isinstance(signature.args[0], types.CPointer):
        start = context.make_array(signature.args[0])(context, builder, start).data
    pointer = context.get_value_type(types.uint64).as_pointer()
    return builder.bitcast(builder.gep(start, [arguments[1]]), pointer)


def _load(_: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_word_at(context, builder, signature, arguments), align=1)

    return types.uint64(data, types.int64), generate


def _store(_: Any, data: Any, at: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _word_at(context, builder, signature, arguments), align=1)

    return types.void(data, types.int64, types.uint64), generate


def _items_at(_: Any, address: Any, dtype: Any) -> Any:
    pointer = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, dtype), generate


items_at = intrinsic(_items_at)  # the memory at an address, to be indexed as that NumPy type
# Eight bytes of an array, or of `items_at`, from any place in it, with no check of its bounds.
load_word, store_word = intrinsic(_load), intrinsic(_store)
