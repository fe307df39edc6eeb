"""Warm starts from an earlier model's weights, though the vocabulary has changed."""

from collections.abc import Mapping, Sequence

import msgspec
import torch
from torch import nn

from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.fields import Field
from adloom.models.nn.pruning import resize_to
from adloom.models.runtime.trained import TrainedModel
from adloom.schemas.settings.training import TrainingSettings

_SHAPES = {
    "retriever": ("dim", "experts", "history"),
    "ranker": ("dim", "layers", "tokens", "rank", "hidden", "request_hidden", "history", "bias"),
}


def incompatibility(
    base: TrainedModel, fields: Sequence[Field], feature_ids: Mapping[str, str], settings: TrainingSettings
) -> str | None:
    """What differs so that `base`'s weights do not fit, if anything does."""
    if list(map(_unsized, base.config.fields)) != list(map(_unsized, fields)):
        return "its attributes or features differ"
    for graph in base.features:
        if feature_ids[graph["name"]] != graph["id"]:
            return f"feature {graph['name']!r} has changed"
    for section, names in _SHAPES.items():
        then, now = getattr(base.config, section), getattr(settings, section).model_dump()
        for name in names:
            if then and then.get(name) != now[name]:
                return f"it has training.{section}.{name} = {then.get(name)}"
    if (ranker := base.config.ranker) and ranker["prune"] > settings.ranker.prune:
        return f"it has training.ranker.prune = {ranker['prune']}, and pruned units do not grow back"
    return None


@torch.no_grad()
def inherit(network: nn.Module, encoder: Encoder, old: nn.Module, old_encoder: Encoder) -> None:
    """Take over the old weights. An id keeps its embedding by its hash; a new one keeps its random start."""
    weights = old.state_dict()
    table, old_rows = network.get_parameter("table").clone(), old_encoder.look_up(encoder.keys)
    table[encoder.rows[old_rows > 0]] = weights["table"][old_rows[old_rows > 0]]
    resize_to(network, weights)
    network.load_state_dict(weights | {"table": table})


def _unsized(field: Field) -> Field:
    return field if field.kind == "vector" else msgspec.structs.replace(field, width=1)
