"""Searching every file of a data_dir for a user's id: decoded, in any spelling, and by its hashes."""

import io
import json
import re
from base64 import urlsafe_b64decode
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from adloom.kernels.hashing import hash_string
from adloom.models.inputs.columns import seed_of
from adloom.operators.features.kernels.rows import KEY_SALT
from adloom.operators.tables.users import mixed
from adloom.schemas.decisions import Signer
from adloom.schemas.erasure.users import word_of
from adloom.storage.data_dir import Storage


def traces(settings, user_id, beside=(), namespaces=("user_id",)):
    """The files that hold the id. `beside` are the values that share a feature's key with it."""
    storage, signer = Storage(settings), Signer.from_settings(settings)
    word = np.array([word_of(user_id)])
    others = np.array([word_of(each) for each in beside], np.int64)
    keys = np.concatenate([mixed(word), mixed(mixed(word) ^ others), mixed(mixed(others) ^ word)])
    words = np.concatenate([word, mixed(word) >> 1 & 2**63 - 1, keys ^ KEY_SALT | 1])
    needles = [each.tobytes() for each in words]
    needles += [hash_string(user_id, seed_of(each)).to_bytes(8, "little") for each in namespaces]
    needles += [each.encode() for each in (user_id, json.dumps(user_id)[1:-1], quote(user_id))]
    files = {path: storage.read(path) for path in storage.list("")}
    files |= {str(draft): draft.read_bytes() for draft in storage.drafts()}
    found = set()
    for path, data in files.items():
        decoded = _decoded(path, data)
        for payload in re.findall(rb"1\.[0-9a-f]{8}\.([\w-]+)", decoded):
            decoded += urlsafe_b64decode(payload + b"==")
        for id_ in set(re.findall(rb"2\.[\w-]{4}\.[\w-]+", decoded)):
            decoded += repr(signer.check(id_.decode(), 0)[1]).encode()
        if any(needle in decoded for needle in needles):
            found.add(path)
    return found


def places(paths):
    """The folders that these files are in, such as archive/events or models."""
    return {
        "/".join(path.split("/")[: 2 if path.startswith(("archive", "imports", "snap")) else 1])
        for path in paths
    }


def _decoded(path, data):
    if path.endswith(".parquet"):
        table = pq.read_table(pa.BufferReader(data))
        return data + repr(table.to_pylist()).encode()
    if path.endswith(".npz"):
        with np.load(io.BytesIO(data)) as arrays:
            return b"".join(arrays[name].tobytes() for name in arrays.files)
    return data
