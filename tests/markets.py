"""A marketplace in one process: intake's checks, and the baseline, whose click rates start at 5%."""

import itertools

import msgspec
import numpy as np
import pyarrow as pa

from adloom.offline.analysis.verdicts import judge
from adloom.operators.answers import Stamp
from adloom.operators.intake import admit
from adloom.operators.pipeline import answer
from adloom.operators.state import State
from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.messages import Positions
from adloom.schemas.requests import check_request
from adloom.schemas.settings import Settings
from adloom.schemas.tables import RESULT_SCHEMA
from adloom.storage.archive import Archive, with_place
from adloom.storage.archive.archive import empty_rows
from adloom.storage.data_dir import Storage

T, MINUTE, HOUR, DAY = 1_767_268_800_000, 60_000, 3_600_000, 86_400_000
ATTRIBUTES = Attributes(context={"country": "string", "age": "int"})


class Market:
    def __init__(self, k=200, attributes=ATTRIBUTES, exploration=None, root=".", **auction):
        self.settings = Settings(
            root=root,
            attributes=attributes,
            retrieval={"k": k, "threads": 1},
            auction=auction | {"key": "k" * 32},
            exploration=exploration or {},
            device="cpu",
        )
        self.state, self.now = State(self.settings), T
        self.log, self.results = [], []
        self._decoder, self._numbers = Decoder(attributes), itertools.count()

    def send(self, kind, *messages):
        if not messages:
            return
        offsets = [next(self._numbers) for _ in messages]
        decoded = self._decoder.decode(
            kind, list(messages), np.full(len(messages), self.now), offsets=offsets
        )
        assert not decoded.refusals
        if kind == "events":
            decoded = admit(decoded, self.state.catalog, 0, self.state.signer, None)
        self.log.append((kind, decoded.table))
        self.state.fold(kind, decoded.table)
        self.state.settle()

    def request(self, **fields):
        return check_request(
            {"user_id": "u"} | fields, "r", self.settings.attributes, self.settings.retrieval.k
        )

    def rank(self, now=None, **fields):
        return self.rank_all([fields], now)[0]

    def rank_all(self, requests, now=None):
        events = sum(kind == "events" for kind, _ in self.log)
        stamp = Stamp(now or self.now, Positions(len(self.log) - events, (events,)))
        results = [each.result for each in answer(self.state, [self.request(**r) for r in requests], stamp)]
        self.results += results
        return results

    def judge(self, ad_id, now=None, **fields):
        return judge(self.state, self.request(**fields), now or self.now, ad_id)

    def echo(self, type_, *ads, **fields):
        self.send("events", *({"type": type_, "decision_id": ad.decision_id} | fields for ad in ads))

    def click(self, ad_id, **fields):
        (shown,) = self.rank(candidates=[ad_id], slots=1, floor_micros=1_000_000, **fields).ads
        self.echo("click", shown)
        return shown.price_micros

    def charged(self):
        return self.state.ledger.charged_micros()

    def archive(self):
        """Store the log and the results, as intake would."""
        archive = Archive(Storage(self.settings))
        archive.adopt(LogIdentity("log", 1))
        for datasets in (["events"], ["ads", "campaigns"]):
            records = [record for record in self.log if record[0] in datasets]
            for dataset in datasets:
                own = [
                    with_place(table, 0, at) for at, (kind, table) in enumerate(records) if kind == dataset
                ]
                rows = pa.concat_tables([empty_rows(dataset, self.settings.attributes), *own])
                archive.write(dataset, 0, 0, len(records), rows, T)
        rows = [
            msgspec.to_builtins(each) | {"request": msgspec.json.encode(each.request)}
            for each in self.results
        ]
        table = with_place(pa.Table.from_pylist(rows, RESULT_SCHEMA), 0, range(len(rows)))
        archive.write("results", 0, 0, len(rows), table, T)
        return self.settings


def prices(result):
    return [(ad.ad_id, ad.price_micros) for ad in result.ads]
