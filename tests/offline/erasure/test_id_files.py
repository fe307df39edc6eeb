"""Files of ids as people save them."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adloom.offline.erasure.id_files import read_user_ids
from adloom.schemas.errors import UsageError

IDS = ["0042", "zoë m", "auth0|7"]
LIST = "0042\nzoë m\nauth0|7\n"


@pytest.mark.parametrize(
    "data",
    [
        LIST.encode(),
        LIST.encode("cp1252"),
        LIST.replace("\n", " \r\n\r\n").encode("utf-16"),
        LIST.replace("\n", "\r").encode("utf-16-le"),
        gzip.compress(LIST.encode(), mtime=0),
        f"user_id\n{LIST}".encode(),
        '\ufeff"Customer ID"\n"0042"\n\ufeff"Customer ID"\n"zoë m"\n"auth0|7"'.encode(),
        "asked;User\n2026-01-01;0042\n2026-01-02;zoë m\nasked;User\n;auth0|7\n".encode(),
        "".join(f'{{"user_id": "{each}"}}\n' for each in IDS).encode(),
    ],
)
def test_a_file_gives_its_ids_and_nothing_else(tmp_path, data):
    (file := tmp_path / "ids.txt").write_bytes(data)
    assert read_user_ids(file) == IDS


def test_parquet_gives_its_numbers_whole(tmp_path):
    pq.write_table(pa.table({"uid": [2**53 + 1, None]}), file := tmp_path / "ids.parquet")
    assert read_user_ids(file) == ["9007199254740993"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("account_id\nu1\n", "line 1: 'account_id' looks like a heading"),
        ("accountId\nu1\n", "heading"),
        ("To erase in May\nuser_id\nu1\n", "heading"),
        ("u0\nuser_id,asked\nu1,today\nu2,today\n", "line 1 is no row"),
        ("u1\n\nu2,today\n", "line 3 looks like CSV"),
        ("u1\n1.23457E+15\n", "line 2: .* has lost digits"),
        ("user_id\n'+4917\n", "apostrophe"),
        ("user_id,asked\nu1,today,u2\nu3,today\n", "line 2: the row has 3 cells"),
    ],
)
def test_a_line_that_may_be_no_id_stops_it(tmp_path, text, why):
    (file := tmp_path / "ids.txt").write_text(text)
    with pytest.raises(UsageError, match=why):
        read_user_ids(file)
