import pytest
import torch

from adloom.models.inputs.encoder import Inputs
from adloom.models.inputs.fields import SIDES, field_of
from adloom.models.nn.pruning import prune, resize_to
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.nn.wukong import Block
from adloom.schemas.settings.training import RankerSettings


@pytest.fixture
def sides(batch):
    return [Inputs.of(batch, side) for side in SIDES]


@pytest.mark.parametrize("settings", [{}, {"layers": 3, "bias": True, "tokens": 5}])
def test_shared_request_work_scores_like_each_pair_alone(encoder, sides, shaken, settings):
    ranker = shaken(RankerNetwork(encoder, RankerSettings(hidden=32, **settings)))
    requests, ads, pairs = sides
    shared = ranker(requests.take(slice(3)), ads.take(slice(30)), pairs.take(slice(30)))
    one = [slice(i, i + 1) for i in range(30)]
    alone = [ranker(requests.take(one[i // 10]), ads.take(one[i]), pairs.take(one[i])) for i in range(30)]
    torch.testing.assert_close(shared, torch.cat(alone))
    assert shared.std(0).min() > 0.01


def test_the_request_is_worked_on_once_at_every_depth(encoder, sides):
    ranker, seen = RankerNetwork(encoder, RankerSettings(layers=3, hidden=32)).eval(), []
    for module in [ranker.attention.encode, *(layer.request for layer in ranker.layers)]:
        module.register_forward_hook(lambda _, inputs, output: seen.append((output.dim(), len(output))))
    ranker(sides[0].take(slice(1)), *sides[1:])
    assert seen == [(3, 1)] * 4


def test_a_block_is_the_papers_formula_over_both_groups(shaken):
    block = shaken(Block(5, 3, RankerSettings(dim=4, tokens=6, rank=2, hidden=8)))
    own, shared = torch.randn(5, 4), torch.randn(3, 4)
    x = torch.cat([own, shared])
    y, w = torch.cat([block.mix_own.linear.weight, block.mix_shared.linear.weight], 1).split([2, 3])
    fmb = block.fm(block.fm_norm((x @ x.T @ y.T).flatten())).view(3, 4)
    expected = block.norm(torch.cat([fmb, w @ x]) + block.residual.linear.weight @ own)
    torch.testing.assert_close(block(own[None, None], shared[None])[0, 0], expected)


@pytest.mark.parametrize("bias", [False, True])
def test_the_stack_has_bias_terms_only_when_asked(encoder, bias):
    layers = RankerNetwork(encoder, RankerSettings(tokens=12, bias=bias)).layers
    assert any(name.endswith("bias") for name, _ in layers.named_parameters()) == bias


def test_every_input_reaches_the_score(rows, encoder, shaken):
    ranker = shaken(RankerNetwork(encoder, RankerSettings(hidden=32)))

    def scores(table):
        return ranker(*(encoder.encode(table, side) for side in SIDES))

    for field in encoder.fields:
        assert (scores(rows.drop_columns(field.column)) - scores(rows)).abs().max() > 1e-3, field.column


def test_an_ad_id_alone_is_enough_to_build_a_ranker(rows, builder):
    encoder = builder(rows, [field_of("ad_id", "ad", "string")])
    logits = RankerNetwork(encoder, RankerSettings())(*(encoder.encode(rows, side) for side in SIDES))
    assert logits.shape == (len(rows), 2)
    assert logits.isfinite().all()


def test_position_shifts_the_click_logit_alone(encoder, sides, batch, shaken):
    ranker = shaken(RankerNetwork(encoder, RankerSettings(hidden=32)))
    clicks, conversions = (ranker(*sides, batch["position"]) - ranker(*sides)).unbind(1)
    torch.testing.assert_close(clicks, ranker.position_effect[batch["position"] + 1])
    assert not conversions.any()


@pytest.mark.parametrize("bias", [False, True])
def test_pruning_shrinks_matrices_and_loses_nothing_where_units_repeat(encoder, sides, shaken, bias):
    torch.manual_seed(0)
    settings = RankerSettings(tokens=12, hidden=64, request_hidden=64, dim=8, bias=bias)
    ranker = shaken(RankerNetwork(encoder, settings))
    for module in ranker.modules():
        if isinstance(module, torch.nn.Linear) and module.out_features == 64:
            for weight in module.parameters():
                weight.data[16:] = torch.cat([weight.data[:16]] * 3)
    before = ranker(*sides)
    prune(ranker, 0.75, lambda: ranker(*sides))
    assert [tuple(linear.weight.shape) for linear in ranker.heads.linears] == [(16, 96), (2, 16)]
    assert ranker.layers[0].candidate.fm.linears[1].weight.shape == (16, 16)
    assert ranker.layers[0].request.fm.linears[1].weight.shape == (16, 16)
    torch.testing.assert_close(ranker(*sides), before, atol=0.02, rtol=0)

    restored = RankerNetwork(encoder, settings).eval()
    resize_to(restored, ranker.state_dict())
    restored.load_state_dict(ranker.state_dict())
    assert torch.equal(restored(*sides), ranker(*sides))
