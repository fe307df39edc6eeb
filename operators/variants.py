"""Variants: the models and settings that answer some of the users."""

from collections.abc import Iterable, Sequence

from xxhash import xxh64_intdigest

from adloom.models.interface import Pinning, Ranker
from adloom.operators.features.graph import Graph
from adloom.operators.index import AdIndex
from adloom.operators.policies import ConversionBids, Floor, MinClickProbability, Policy
from adloom.schemas.attributes import FEATURE_PREFIX
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.times import parse_duration


def pinned_graphs(model: Pinning) -> list[Graph]:
    return [Graph.from_json(graph) for graph in model.features]


class Variant:
    """One way to answer: an index with its retriever, a ranker, policies and the auction's settings."""

    def __init__(
        self,
        name: str,
        index: AdIndex,
        ranker: Ranker,
        auction: AuctionSettings,
        policies: Sequence[Policy] = (),
        share: float = 1.0,
    ) -> None:
        self.name, self.share = name, share
        self.index, self.ranker, self.auction = index, ranker, auction
        self.repeat_window_ms = parse_duration(auction.repeat_click_window)
        quality = [MinClickProbability(auction.min_p_click)] if auction.min_p_click else []
        self.policies: list[Policy] = [
            ConversionBids(auction.default_p_conversion),
            Floor(auction.floor_micros),
            *quality,
            *policies,
        ]
        self.follow_models()

    def follow_models(self) -> None:
        """Find the features that its models read. Call it again when its index has switched."""
        ranking, retrieving = pinned_graphs(self.ranker), pinned_graphs(self.index.model)
        self.pinned = list({(graph.name, graph.id): graph for graph in (*ranking, *retrieving)}.values())
        # The id of each feature that a model reads, by the name of its column.
        self.retriever_columns = _columns(graph for graph in retrieving if not graph.per_candidate)
        self.ranker_columns = _columns(graph for graph in ranking if not graph.per_candidate)
        self.candidate_columns = _columns(graph for graph in ranking if graph.per_candidate)

    def takes(self, user_id: str | None) -> bool:
        """Whether the user is in this variant's share. A larger share keeps the users of a smaller."""
        return (
            user_id is not None and xxh64_intdigest(f"{self.name}\0{user_id}".encode()) < self.share * 2**64
        )


def _columns(graphs: Iterable[Graph]) -> dict[str, str]:
    return {FEATURE_PREFIX + graph.name: graph.id for graph in graphs}
