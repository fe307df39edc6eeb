import numpy as np
import pyarrow as pa
import pytest
import torch

from adloom.models.inputs.encoder_builder import EncoderBuilder
from adloom.models.inputs.fields import SIDES, field_of
from adloom.offline.training.evaluation import torch_threads

FIELDS = [
    field_of("ad_id", "ad", "string"),
    field_of("ad__tags", "ad", "string[]"),
    field_of("ad__price", "ad", "float"),
    field_of("ad__text", "ad", "float[3]"),
    field_of("context__country", "request", "string"),
    field_of("context__age", "request", "int"),
    field_of("context__profile", "request", "float[3]"),
    field_of("feature__recent", "request", "string[]", holds="ad_id"),
    field_of("feature__tags", "request", "string[]", holds="ad__tags"),
    field_of("feature__rate", "pair", "float"),
]


@pytest.fixture(autouse=True)
def one_thread():
    with torch_threads(1):
        yield


@pytest.fixture(scope="session")
def rows():
    """Every kind of input, with nulls and empty lists."""
    random, count = np.random.default_rng(0), 600

    def holed(values):
        return [None if random.random() < 0.1 else value for value in values]

    def lists(prefix, kinds):
        return holed(
            [[f"{prefix}{i}" for i in random.integers(kinds, size=random.integers(6))] for _ in range(count)]
        )

    return pa.table(
        {
            "ad_id": [f"ad{i}" for i in random.integers(40, size=count)],
            "ad__tags": lists("tag", 9),
            "ad__price": holed(random.lognormal(size=count)),
            "ad__text": holed(random.normal(size=(count, 3)).tolist()),
            "context__country": holed(random.choice(["DE", "FR", "US"], count).tolist()),
            "context__age": holed(random.integers(18, 80, count).tolist()),
            "context__profile": holed(random.normal(size=(count, 3)).tolist()),
            "feature__recent": lists("ad", 45),
            "feature__tags": lists("tag", 9),
            "feature__rate": random.random(count),
        }
    )


@pytest.fixture(scope="session")
def builder():
    def builder(table, fields=FIELDS, max_ids=1000):
        found = EncoderBuilder(fields, max_ids, seed=0)
        found.add(table)
        encoder = found.encoder()
        encoder.popularity[1:] = torch.linspace(-1, 1, encoder.ads)
        return encoder

    return builder


@pytest.fixture(scope="session")
def encoder(rows, builder):
    return builder(rows)


@pytest.fixture(scope="session")
def batch(rows, encoder):
    """The rows as training sees them. A high `feature__rate` makes a click."""
    tensors = {name: part for side in SIDES for name, part in encoder.encode(rows, side).named(side).items()}
    clicked = (tensors["pair.numbers"][:, 0] > 0.6).float()
    converted = torch.where(clicked > 0, (torch.arange(len(rows)) % 3 == 0).float(), torch.nan)
    return tensors | {"clicked": clicked, "converted": converted, "position": torch.arange(len(rows)) % 4}


@pytest.fixture(scope="session")
def shaken():
    """Moves every weight off its start, where many are zero and would hide mistakes."""

    def shaken(network):
        generator = torch.Generator().manual_seed(0)
        for weight in network.parameters():
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
        return network.eval()

    return shaken
