"""Erased users in a trained model's vocabulary, which has a hash and an embedding for each id."""

import os
from collections.abc import Collection
from functools import partial

import numpy as np
import pyarrow as pa
import safetensors.numpy

from adloom.kernels.hashing import hash_strings
from adloom.models.inputs.columns import seed_of
from adloom.models.interface import BY_EMBEDDING_ROW
from adloom.operators.features.graph import Graph
from adloom.operators.features.scopes import text_columns
from adloom.schemas.attributes import CANDIDATE_PREFIX, CONTEXT_PREFIX, FEATURE_PREFIX
from adloom.schemas.mentions import is_distinctive
from adloom.schemas.rows import Words
from adloom.schemas.words import source_of
from adloom.storage.models import Card, ModelStore

_KEYS, _ROWS = "encoder.keys", "encoder.rows"
_BY_ROW = [f"{network}.{name}" for network in ("retriever", "ranker") for name in BY_EMBEDDING_ROW]


def scrub_vocabulary(store: ModelStore, version: str, user_ids: Collection[str]) -> bool:
    """Make the users unknown to a model, and say whether it knew any. No other score changes."""
    keys = _keys_of(store.card(version), user_ids)
    return len(keys) > 0 and store.edit_weights(version, partial(_without, keys))


def _keys_of(card: Card, user_ids: Collection[str]) -> Words:
    """The key that each id would have in each input that can hold one."""
    graphs = {FEATURE_PREFIX + each["name"]: Graph.from_json(each) for each in card.config["features"]}
    every, distinctive = (pa.array(ids, pa.string()) for ids in (user_ids, filter(is_distinctive, user_ids)))
    keys = [np.zeros(0, np.uint64)]
    for field in (field for field in card.config["fields"] if field["kind"] == "id"):
        columns = {field["column"]}
        if graph := graphs.get(field["column"]):
            columns = text_columns(graph.nodes[-1], {node.id: node for node in graph.nodes})
        if "user_id" in columns:
            keys.append(hash_strings(every, seed_of(field["namespace"])))
        elif any(source_of(each).startswith((CONTEXT_PREFIX, CANDIDATE_PREFIX, "query")) for each in columns):
            keys.append(hash_strings(distinctive, seed_of(field["namespace"])))
    return np.concatenate(keys).view(np.int64)


def _without(unwanted: Words, weights: bytes) -> bytes | None:
    """Each such key gives way to a random one, since the card fixes their number, and its rows are zeroed."""
    tensors = {name: tensor.copy() for name, tensor in safetensors.numpy.load(weights).items()}
    # A joined model has two vocabularies.
    prefixes = [name.removesuffix(_KEYS) for name in tensors if name.endswith(_KEYS)]
    found = sum(_blank(unwanted, tensors, prefix) for prefix in prefixes)
    return safetensors.numpy.save(tensors) if found else None


def _blank(unwanted: Words, tensors: dict[str, np.ndarray], prefix: str) -> int:
    keys, rows = tensors[prefix + _KEYS], tensors[prefix + _ROWS]
    found = np.flatnonzero(np.isin(keys, unwanted))
    for name in tensors.keys() & {prefix + each for each in _BY_ROW}:
        tensors[name][rows[found]] = 0
    keys[found] = np.frombuffer(os.urandom(8 * len(found)), np.int64)
    order = keys.argsort()
    tensors |= {prefix + _KEYS: keys[order], prefix + _ROWS: rows[order]}
    return len(found)
