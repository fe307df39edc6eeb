"""All that requests are answered from, as a fold over the log.

Workers, replays and explanations all hold this class and run one pipeline over it, which is why they agree.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.models.interface import BASELINE, Model
from adloom.operators.baseline import Baseline, BaselineBiases
from adloom.operators.features.engine import FeatureEngine
from adloom.operators.features.graph import Graph
from adloom.operators.features.plan import Plan
from adloom.operators.index import AdIndex, Embeddings, resolve_device
from adloom.operators.live_bias import LiveBiases
from adloom.operators.market.ledger import Ledger
from adloom.operators.market.sales import Sales
from adloom.operators.new_ads import NewAds
from adloom.operators.request_rows import CandidateRows, RequestRows
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.stale_ads import StaleAds
from adloom.operators.tasks import Task, run_now
from adloom.operators.variants import NO_ARMS, Arms, Variant, pinned_graphs
from adloom.schemas.decisions import Signer
from adloom.schemas.decisions.context import ContextCodec
from adloom.schemas.settings import Settings
from adloom.schemas.shards import WHOLE, Shard

Arrays = Mapping[str, NDArray[Any]]


class State:
    """The catalogue, features, ledger and index, with the releases in use. One thread owns it."""

    def __init__(
        self,
        settings: Settings,
        features: Mapping[str, Graph] | None = None,
        model: Model | None = None,
        signer: Signer | None = None,
        warm: Iterable[Graph] = (),
        snapshot: Arrays | None = None,
        arms: Arms = NO_ARMS,
        shard: Shard = WHOLE,
    ) -> None:
        self.settings = settings
        self.signer = signer or Signer.from_settings(settings)
        self.context_codec = ContextCodec(settings.attributes.context)
        self._baseline = Baseline()
        self.model: Model = model or self._baseline
        self.graphs = dict(features or {})
        self.awaited: frozenset[str] = frozenset()  # released names whose backfill is not done
        self.arms = arms
        self.pinned = [graph for each in (self.model, arms.model) if each for graph in pinned_graphs(each)]

        self.catalog = Catalog(settings.attributes)
        self.new_ads = NewAds(settings.exploration, self.catalog) if settings.exploration.share else None
        self.features = FeatureEngine(self.with_those_in_use(warm), settings.feature_store, shard)
        self.ledger = Ledger(settings.auction, shard)
        self._capped: NDArray[np.int64] | None = None
        if snapshot is not None:
            self.catalog.restore(unnested("catalog", snapshot))
            self.features.restore(unnested("features", snapshot))
            self.ledger.restore(unnested("ledger", snapshot))
        self._live_biases = LiveBiases(self.catalog, self.features)
        self.index = self._new_index(self.model)
        self._trial_index = self._new_index(arms.model) if arms.model else None
        self._filling: list[AdIndex] = []
        self._biases = BaselineBiases(self._baseline, self.catalog, self.features)
        self._stale = StaleAds(self.catalog)  # whose counts have changed since `settle`
        self._follow_models()
        if self.new_ads:
            self.new_ads.written(self.catalog.slots())
            self._stale.mark_all()
        self._check_columns()

    # Folding

    def fold(self, kind: str, table: pa.Table) -> None:
        {"events": self.fold_events, "ads": self.fold_ads, "campaigns": self.fold_campaigns}[kind](table)

    def fold_events(self, events: pa.Table) -> None:
        """The state does not depend on the order of batches, or on the partition that one came from."""
        self.features.fold(events)
        self.ledger.fold_events(events)
        self._note_events(events["ad_id"])

    def fold_digest(self, events: pa.Table, sales: Sales) -> None:
        """`fold_events`, from the digest of events that are all of other shards' users."""
        self.features.fold_common(events)
        self.ledger.fold_sales(sales)
        self._note_events(events["ad_id"])

    def fold_ads(self, ads: pa.Table) -> None:
        change = self.catalog.apply(ads)
        for index in (*self.indexes, *self._filling):
            index.update(change)
        self.ledger.fold_ads(ads, change.accepted)
        self._capped = None
        if self.new_ads:
            self.new_ads.written(change.slots)
        if self._by_baseline or self.new_ads:
            self._stale.mark(ads["ad_id"])

    def fold_campaigns(self, campaigns: pa.Table) -> None:
        self.ledger.fold_campaigns(campaigns)

    @property
    def is_settled(self) -> bool:
        return not self._stale.count

    @property
    def unsettled(self) -> int:
        """About how many ads `settle` has to visit."""
        return self._stale.count + self.index.unsettled

    def settle(self, now: int | None = None) -> None:
        """Finish what folds put off, since doing it once for many costs less. Requests need this first.

        Given the time, it also does what a request would have to do for the ads' live biases.
        """
        if now is not None:
            self._live_biases.now = now
            for index in self.indexes:
                index.settle(now)
        if not self._stale.count or not len(slots := self._stale.take()):
            return
        if self._by_baseline:
            biases = self._biases.of(slots)
            for index in self._by_baseline:
                index.set_bias(slots, biases)
        if self.new_ads:
            self.new_ads.recount(slots, self.features)

    def evict(self, before: int, caught_up: bool = True) -> None:
        """Free what no query from `before` on can see."""
        run_now(self.evicting(before, caught_up))

    def evicting(self, before: int, caught_up: bool = True) -> Task[None]:
        """`evict` in short steps, between which the state may be used in any way."""
        self.ledger.evict(before, caught_up)
        yield None
        yield from self.features.evicting(before)

    def snapshot(self) -> Task[dict[str, NDArray[Any]]]:
        """Copies of the state's arrays. Until the task ends, requests may be answered and nothing changed.

        The index is left out: it follows from the catalogue and the model.
        """
        return {
            **nested("catalog", (yield from self.catalog.snapshot())),
            **nested("features", (yield from self.features.snapshot())),
            **nested("ledger", (yield from self.ledger.snapshot())),
        }

    # Releases

    def with_those_in_use(self, graphs: Iterable[Graph]) -> list[Graph]:
        """`graphs`, and those that serving needs now. The baseline's is kept so that it can always serve."""
        every = [*graphs, *self.graphs.values(), *self.pinned, self._baseline.graph]
        every += [self.new_ads.graph] if self.new_ads else []
        return list({graph.id: graph for graph in every}.values())

    def holds(self, graphs: Iterable[Graph]) -> bool:
        return all(graph.id in self.features.graphs for graph in graphs)

    def use_plan(self, plan: Plan, backfilled: FeatureEngine | None = None) -> None:
        """Hold the plan's features, and any that came into use while it was being made."""
        graphs = self.with_those_in_use(plan.graphs.values())
        self.features.switch(plan if len(graphs) == len(plan.graphs) else graphs, backfilled)
        self._check_columns()

    def use_features(self, graphs: Mapping[str, Graph], awaited: frozenset[str]) -> None:
        """Make these the live features. They must be held already."""
        self.graphs, self.awaited = dict(graphs), awaited

    def use_model(self, model: Model, prepared: Embeddings) -> None:
        """Switch the user tower, the ad vectors and the ranker as one. Its features must be held already."""
        self.index.switch(prepared)
        self.model = model
        self._follow_models()

    def prepare_arms(self, arms: Arms) -> Task[AdIndex | None]:
        """The index of their model, if they have one. Call `use_arms` in the step in which this ends."""
        if arms.model is None or arms.model is self.arms.model:
            return self._trial_index if arms.model else None
        index = self._new_index(self._baseline, empty=True)
        self._filling.append(index)
        try:
            yield from index.fill(arms.model)
        finally:
            self._filling.remove(index)
        return index

    def use_arms(self, arms: Arms, prepared: AdIndex | None = None, promote: bool = False) -> None:
        """Serve each treatment's users with it. The features of its model must be held already.

        With `promote`, the model that was on trial serves everybody, from the index that it has.
        """
        if promote:
            assert self._trial_index is not None and self.arms.model
            self.index, self.model = self._trial_index, self.arms.model
        has_same_models = prepared is self._trial_index
        self.arms, self._trial_index = arms, prepared
        self._vary() if has_same_models else self._follow_models()

    # Reading

    @property
    def shard(self) -> Shard:
        """The users whose features and caps it holds."""
        return self.features.shard

    def capped_slots(self) -> NDArray[np.int64]:
        """Of every ad that has a frequency cap."""
        if self._capped is None:
            self._capped = self.catalog.lookup(self.ledger.caps.capped_ads())
        return self._capped

    def variant_for(self, user_id: str | None) -> Variant:
        if not (treatments := self.arms.treatments):
            return self._variants[()]
        return self._variants[tuple(each.takes(user_id) for each in treatments)]

    def named_features(self) -> dict[str, str]:
        """The id of each live feature by name, and of any other that a model pins as `name@version`."""
        named = {name: graph.id for name, graph in self.graphs.items()}
        for graph in self.pinned:
            if graph != self._baseline.graph and (
                graph.name in self.awaited or named.setdefault(graph.name, graph.id) != graph.id
            ):
                named[f"{graph.name}@{graph.id[:8]}"] = graph.id
        return named

    def failed_features(self) -> list[str]:
        failed = self.features.stopped(self._unreadable)
        return sorted(name for name, id_ in self.named_features().items() if id_ in failed) if failed else []

    def _note_events(self, ad_ids: pa.ChunkedArray) -> None:
        for index in (*self.indexes, *self._filling):
            index.note_events(ad_ids)
        if self._by_baseline or self.new_ads:
            self._stale.mark(ad_ids)

    def _new_index(self, model: Model, empty: bool = False) -> AdIndex:
        settings = self.settings
        return AdIndex(
            self.catalog,
            settings.retrieval,
            model,
            resolve_device(settings.device),
            search=settings.search,
            conversion_rate=settings.auction.default_p_conversion,
            terms_of=self._live_biases,
            empty=empty,
            fallback=settings.device == "auto",
        )

    def _follow_models(self) -> None:
        auction, trial = self.settings.auction, self._trial_index
        self._live, self._on_trial = Variant(self.index, self.model, auction), None
        if trial is not None and self.arms.model:
            self._on_trial = Variant(trial, self.arms.model, auction)
        variants = [each for each in (self._live, self._on_trial) if each]
        self.pinned = [graph for variant in variants for graph in variant.pinned]
        self.indexes = [variant.index for variant in variants]
        self._by_baseline = [index for index in self.indexes if index.model.retriever_key == BASELINE]
        if self._by_baseline:
            self._stale.mark_all()
        self._vary()

    def _vary(self) -> None:
        self._variants = self.arms.variants(self._live, self._on_trial, self.settings.auction)

    def _check_columns(self) -> None:
        """Find the features that were released for attributes of other types than are declared now."""
        attributes, no_ads = self.settings.attributes, self.catalog.rows(self.catalog.lookup([]))
        rows = RequestRows([], attributes, 0), CandidateRows(no_ads, attributes, [], np.zeros(0))
        self._unreadable = {id_: why for each in rows for id_, why in self.features.unreadable(each).items()}
