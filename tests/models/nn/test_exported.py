import msgspec
import pytest
import torch
from torch import nn

from adloom.models.nn.exported import AtenCall, AtenGraph, Exported, export
from adloom.schemas.errors import AdloomError


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norm, self.heads, self.scale = nn.BatchNorm1d(8), nn.Linear(8, 2), torch.tensor(2.0)

    def forward(self, request, candidate):
        tokens = self.attend(torch.cat([request, candidate], 1))
        first, *_ = tokens.unbind(1)
        largest = tokens.masked_fill(tokens < 0, -torch.inf).amax(1).clamp(min=-1)
        pairs = torch.einsum("nrd,ncd->nd", request, candidate) * torch.arange(8)
        return self.heads(nn.functional.silu(self.norm(first + largest + pairs))) * self.scale


def test_a_module_runs_the_same_from_json_for_any_number_of_rows():
    module, tokens = Mixed(), (torch.randn(300, 3, 8), torch.randn(300, 2, 8))
    module(*tokens)  # which moves the normalisation's statistics
    exported = export(module, [(3, 8), (2, 8)])
    program = msgspec.json.decode(msgspec.json.encode(exported.program), type=AtenGraph)
    loaded = Exported(program, exported.state_dict())
    for rows in (1, 128, 300):
        torch.testing.assert_close(loaded(*(t[:rows] for t in tokens)), module(*(t[:rows] for t in tokens)))


@pytest.mark.parametrize(
    "name", ["aten.from_file.default", "aten.rand.default", "os.system", "aten.__class__.mro"]
)
def test_only_operators_that_compute_are_loaded(name):
    with pytest.raises(AdloomError, match=name):
        Exported(AtenGraph([], {}, [AtenCall("x", name, [], {})], "x"), {})
