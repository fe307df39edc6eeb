"""Warm starts from an earlier model's weights, though the vocabulary has changed."""

from collections.abc import Mapping, Sequence

import msgspec
import torch

from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.fields import Field
from adloom.models.interface import BY_EMBEDDING_ROW
from adloom.models.nn.layers import EmbeddingNetwork
from adloom.models.nn.pruning import resize_to
from adloom.models.runtime.trained import TrainedModel
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.training import TrainingSettings

_SHAPES = {
    "retriever": ("dim", "experts", "history"),
    "ranker": ("dim", "layers", "tokens", "rank", "hidden", "request_hidden", "history", "bias", "module"),
}


def shaped_like(base: TrainedModel, settings: TrainingSettings) -> TrainingSettings:
    """The settings with `base`'s shapes where they set none, since the defaults may have changed."""
    sections = {}
    for section, names in _SHAPES.items():
        then, now = getattr(base.config, section) or {}, getattr(settings, section)
        unset = [
            name for name in names if name in then and name not in now.model_fields_set and name != "module"
        ]
        sections[section] = now.model_copy(update={name: then[name] for name in unset})
    return settings.model_copy(update=sections)


def incompatibility(
    base: TrainedModel, fields: Sequence[Field], feature_ids: Mapping[str, str], settings: TrainingSettings
) -> str | None:
    """What differs so that `base`'s weights do not fit, if anything does."""
    if _declared(base.config.fields) != _declared(fields):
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
def inherit(network: EmbeddingNetwork, encoder: Encoder, old: EmbeddingNetwork, old_encoder: Encoder) -> None:
    """Take over the old weights. An id keeps its embedding by its hash; a new one keeps its random start."""
    weights, old_rows = old.state_dict(), old_encoder.look_up(encoder.keys.to(old_encoder.keys.device)).cpu()
    shape = network.table.shape
    for name in weights.keys() & BY_EMBEDDING_ROW:
        known = weights[name].cpu()
        weights[name] = network.table.clone() if name == "table" else torch.zeros(shape[: known.ndim])
        weights[name][encoder.rows.cpu()[old_rows > 0]] = known[old_rows[old_rows > 0]]
    try:
        resize_to(network, weights)
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
    except (KeyError, RuntimeError):
        raise AdloomError(
            "the ranker's module has changed its weights' shapes; train from the start."
        ) from None


def _declared(fields: Sequence[Field]) -> list[Field]:
    """Without what was found in the rows."""
    own = (field for field in fields if not field.edges)
    return [field if field.kind == "vector" else msgspec.structs.replace(field, width=1) for field in own]
