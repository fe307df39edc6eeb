"""Variants: the models and settings that answer some of the users."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from itertools import compress, product
from typing import Any, Self

from xxhash import xxh64_intdigest

from adloom.models.interface import Model, Pinning, Ranker
from adloom.operators.features.graph import Graph
from adloom.operators.index import AdIndex
from adloom.operators.policies import ConversionBids, Floor, MinClickProbability, Policy
from adloom.schemas.attributes import FEATURE_PREFIX
from adloom.schemas.decisions.payload import Arm
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.times import parse_duration


def pinned_graphs(model: Pinning) -> list[Graph]:
    return [Graph.from_json(graph) for graph in model.features]


@dataclass(frozen=True)
class Treatment:
    """What one experiment changes for its share of the users."""

    name: str
    share: float
    model: Model | None = None
    auction: Mapping[str, Any] = field(default_factory=dict)

    def takes(self, user_id: str | None) -> bool:
        """Whether the user is in the share. A larger one keeps the users of a smaller."""
        return (
            user_id is not None and xxh64_intdigest(f"{self.name}\0{user_id}".encode()) < self.share * 2**64
        )


@dataclass(frozen=True)
class Arms:
    """The running treatments, of which no two change the same thing, and the settings promoted so far."""

    treatments: tuple[Treatment, ...] = ()
    promoted: Mapping[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> Model | None:
        """The one that is on trial."""
        return next((each.model for each in self.treatments if each.model), None)

    def variants(
        self, live: "Variant", on_trial: "Variant | None", auction: AuctionSettings
    ) -> dict[tuple[bool, ...], "Variant"]:
        """The variant of a user, by whether each treatment takes them."""
        found = {}
        for taken in product((False, True), repeat=len(self.treatments)):
            own = list(compress(self.treatments, taken))
            changes = {name: value for each in own for name, value in each.auction.items()}
            models = on_trial if on_trial and any(each.model for each in own) else live
            variant = found[taken] = models.under(auction.model_copy(update={**self.promoted, **changes}))
            variant.arm = "treatment" if own else "control" if taken else None
            variant.treatments = [each.name for each in own]
        return found


NO_ARMS = Arms()


class Variant:
    """One way to answer: an index with its retriever, a ranker, policies and the auction's settings."""

    def __init__(self, index: AdIndex, ranker: Ranker, auction: AuctionSettings) -> None:
        self.index, self.ranker = index, ranker
        self.arm: Arm = None
        self.treatments: list[str] = []
        ranking, retrieving = pinned_graphs(ranker), pinned_graphs(index.model)
        self.pinned = list({(graph.name, graph.id): graph for graph in (*ranking, *retrieving)}.values())
        # The id of each feature that a model reads, by the name of its column.
        self.retriever_columns = feature_columns(graph for graph in retrieving if not graph.per_candidate)
        self.ranker_columns = feature_columns(graph for graph in ranking if not graph.per_candidate)
        self.candidate_columns = feature_columns(graph for graph in ranking if graph.per_candidate)
        self._use(auction)

    def under(self, auction: AuctionSettings) -> Self:
        """The same models with other settings."""
        other = copy(self)
        other._use(auction)
        return other

    def _use(self, auction: AuctionSettings) -> None:
        self.auction, self.repeat_window_ms = auction, parse_duration(auction.repeat_click_window)
        quality = [MinClickProbability(auction.min_p_click)] if auction.min_p_click else []
        self.policies: list[Policy] = [
            ConversionBids(auction.default_p_conversion),
            Floor(auction.floor_micros),
            *quality,
        ]


def feature_columns(graphs: Iterable[Graph]) -> dict[str, str]:
    return {FEATURE_PREFIX + graph.name: graph.id for graph in graphs}
