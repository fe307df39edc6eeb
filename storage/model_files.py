"""A model as JSON and safetensors. The halves of a joined one have their configurations under "halves"."""

from typing import Any

import msgspec
import safetensors.torch

from adloom.models.runtime.joined import JoinedModel, StoredModel, retrieving_half
from adloom.models.runtime.trained import ModelConfig, TrainedModel, under
from adloom.operators.baseline import Baseline


def packed(model: StoredModel) -> tuple[dict[str, Any], bytes]:
    if isinstance(model, TrainedModel):
        return msgspec.to_builtins(model.config), safetensors.torch.save(model.tensors())
    named = {"retrieving": retrieving_half(model), "ranking": model.ranking}
    halves = {name: half for name, half in named.items() if half}
    config = {
        "fields": [field for half in halves.values() for field in half.config.fields],
        "features": list({g["name"]: g for half in halves.values() for g in half.features}.values()),
        "halves": {name: half.config for name, half in halves.items()},
    }
    tensors = {f"{name}.{key}": each for name, half in halves.items() for key, each in half.tensors().items()}
    return msgspec.to_builtins(config), safetensors.torch.save(tensors)


def unpacked(version: str, config: dict[str, Any], weights: bytes, device: str) -> StoredModel:
    tensors = safetensors.torch.load(weights)

    def trained(own: dict[str, Any], prefix: str) -> TrainedModel:
        return TrainedModel.from_tensors(
            version, msgspec.convert(own, ModelConfig), under(prefix, tensors), device
        )

    if "halves" not in config:
        return trained(config, "")
    halves = {name: trained(own, f"{name}.") for name, own in config["halves"].items()}
    return JoinedModel(version, halves.get("retrieving") or Baseline(), halves["ranking"])
