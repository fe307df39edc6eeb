"""A request's query and context, as its decision ids carry them to its events.

An event so needs no join with a result, which it may overtake. The bytes are MessagePack: the query and a map
of the attributes. Each goes by a short hash of its name and type, so that declarations may change meanwhile.
"""

import zlib
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.arrays import null_mask
from adloom.schemas.attributes import CONTEXT_PREFIX

MAX_CONTEXT_BYTES = 2048  # of the attributes, so that an id still fits an address

_Context = tuple[str | None, dict[int | str, Any]]
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Context).decode
_NO_QUERY = _encode((None, {}))[:2]


class ContextCodec:
    """For one declaration of attributes. Vectors are left out, since no feature of events can read one."""

    def __init__(self, declared: Mapping[str, str]) -> None:
        texts = {
            name: f"{name}:{type_}" for name, type_ in declared.items() if not type_.startswith("float[")
        }
        hashes = {name: zlib.crc32(text.encode()) & 0xFFFF for name, text in texts.items()}
        uses = Counter(hashes.values())
        self._keys = {name: hash_ if uses[hash_] == 1 else texts[name] for name, hash_ in hashes.items()}

    def pack(self, query: str | None, attributes: Mapping[str, Any]) -> tuple[bytes, list[str]]:
        """The bytes, and the attributes that were too large for them."""
        held = {key: attributes[name] for name, key in self._keys.items() if name in attributes}
        packed, left_out = _encode((query, held)) if query or held else b"", []
        if len(packed) > MAX_CONTEXT_BYTES:
            sizes = {name: len(_encode({key: held[key]})) for name, key in self._keys.items() if key in held}
            while sum(sizes.values()) > MAX_CONTEXT_BYTES:
                left_out.append(name := max(sizes, key=sizes.__getitem__))
                del sizes[name], held[self._keys[name]]
            packed = _encode((query, held))
        return packed, left_out

    def inherited(self, events: pa.Table, packed: pa.Array) -> dict[str, pa.ChunkedArray]:
        """The columns in which some event lacks a value, with its decision's in that place."""
        if packed.null_count == len(packed):
            return {}
        gaps = {name: key for name, key in self._keys.items() if events[CONTEXT_PREFIX + name].null_count}
        has_query = pc.invert(pc.starts_with(packed, _NO_QUERY)).fill_null(False)
        lacks = np.asarray(pc.and_(has_query, events["query"].is_null()))
        for name in gaps:
            lacks = lacks | np.asarray(events[CONTEXT_PREFIX + name].is_null())
        if not (lacks := lacks & ~null_mask(packed)).any():
            return {}
        # A request's events share its context, so each is read once.
        encoded = pc.if_else(lacks, packed, None).dictionary_encode()
        queries, contexts = zip(*map(_read, encoded.dictionary.to_pylist()), strict=True)
        values = {CONTEXT_PREFIX + name: [each.get(key) for each in contexts] for name, key in gaps.items()}
        return {
            name: pc.coalesce(events[name], pa.array(own, events[name].type).take(encoded.indices))
            for name, own in (values | {"query": list(queries)}).items()
        }


@cache
def codec_of(schema: pa.Schema) -> ContextCodec:
    """For the attributes that a schema of events or queries has."""
    fields = (field for field in schema if field.name.startswith(CONTEXT_PREFIX))
    return ContextCodec({f.name.removeprefix(CONTEXT_PREFIX): f.metadata[b"type"].decode() for f in fields})


def _read(packed: bytes) -> _Context:
    try:
        return _decode(packed)
    except (msgspec.DecodeError, ValueError, RecursionError):  # anyone can make an id where there is no key
        return None, {}
