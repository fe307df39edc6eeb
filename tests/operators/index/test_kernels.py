import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from llvmlite import binding, ir

from adloom.kernels.llvm import I8, I32, I64, advance
from adloom.models.interface import ExpertQuery
from adloom.operators.index import cpu, reference
from adloom.operators.index.dots import KERNELS, supported_kernels
from adloom.operators.index.layout import TILE, Ads, to_bitmap
from adloom.operators.index.quantize import quantize, quantize_queries
from adloom.operators.index.threads import Threads
from adloom.schemas.errors import AdloomError
from tests.operators.index.cases import assert_same, random_query, random_scan

THREADS = Threads(3)


@pytest.fixture(params=KERNELS, scope="module")
def kernel(request):
    if request.param not in supported_kernels():
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@settings(max_examples=40, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    count=st.integers(1, 40) | st.integers(TILE - 20, 2 * TILE + 20),
    dim=st.sampled_from([1, 7, 64, 65, 200]),
    experts=st.integers(1, 9),
    requests=st.lists(
        st.tuples(st.sampled_from([0, 0.002, 0.1, 0.4, 0.9, 1]), st.integers(0, 20) | st.integers(0, 5000)),
        min_size=1,
        max_size=6,
    ),
    looks=st.sampled_from([1, 5, 3000]),
)
@example(seed=0, count=26 * TILE, dim=64, experts=4, requests=[(1, 200), (0.1, 200), (0.7, 3)], looks=9000)
@example(
    seed=2, count=3 * TILE, dim=64, experts=4, requests=[(0.15, 9)] * 6 + [(0.02, 9), (0, 9)], looks=9000
)
@example(seed=1, count=26 * TILE, dim=8, experts=1, requests=[(1, 200), (0.1, 200)], looks=1)
def test_top_k_equals_the_reference_bit_for_bit(kernel, seed, count, dim, experts, requests, looks):
    shares, k = zip(*requests, strict=True)
    case = random_scan(seed, count, dim, experts, shares, looks)
    assert_same(cpu.top_k(*case, k, kernel, THREADS), reference.top_k(*case, k))


def test_the_largest_codes_do_not_saturate(kernel):
    signs = np.where(np.random.default_rng(0).random((TILE, 1)) < 0.5, -1.0, 1.0) * np.ones(1024)
    ads = Ads(*quantize(signs), np.zeros(TILE, np.float32), np.arange(TILE))
    queries = quantize_queries([ExpertQuery(np.ones((2, 1024), np.float32), np.zeros(2, np.float32))])
    (found,) = cpu.top_k(ads, queries, to_bitmap(np.ones((1, TILE), bool)), [TILE], kernel, THREADS)
    np.testing.assert_allclose(found.scores[[0, -1]], [1024, -1024], rtol=1e-6)


def test_the_bound_spares_most_ads_the_gate(kernel):
    ads, _, masks = random_scan(0, 30 * TILE, 64, 4, [1], 2 * TILE)
    queries = quantize_queries([random_query(np.random.default_rng(0), 4, 64)])
    (found,) = cpu.top_k(ads, queries, masks, [10], kernel, Threads(1))
    assert 10 <= found.gated < found.eligible / 10


def test_the_reference_is_the_formula():
    ads, *_ = random_scan(0, TILE, 64, 3, [1], TILE)
    queries = quantize_queries([random_query(np.random.default_rng(1), 3, 64, spread=4)])
    rows = (queries.codes * queries.scales[..., None].astype(np.float64))[0, :, :3]
    vectors = ads.codes * ads.scales[:, None].astype(np.float64)
    logits, gates = torch.from_numpy(rows @ vectors.T + queries.offsets[0, :, :3, None])
    expected = (gates.softmax(0) * logits).sum(0).numpy() + ads.biases
    np.testing.assert_allclose(
        reference.score(ads, np.arange(TILE), queries, 0)[0], expected, rtol=1e-5, atol=1e-4
    )


def test_quantizing_keeps_every_score_finite():
    codes, scales = quantize(np.array([[np.nan, np.inf, -1e38], [0, 0, 0], [1e-44, 0, 0]], np.float32))
    assert codes[:, :3].tolist() == [[0, 127, -127], [0, 0, 0], [0, 0, 0]]
    assert np.isfinite(scales).all()


def test_quantizing_leaves_no_error_along_the_vector():
    vectors = np.random.default_rng(0).normal(size=(100, 64)).astype(np.float32)
    codes, scales = quantize(vectors)
    np.testing.assert_allclose((codes * vectors).sum(1) * scales, (vectors**2).sum(1), rtol=1e-5)
    for row in (0, 57):
        assert quantize(vectors[row : row + 1])[1] == scales[row]


def test_the_portable_kernel_compiles_to_dot_product_instructions_on_arm():
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I8.as_pointer()] * 3 + [I64]), "multiply")
    block, row, out, dim = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    sums = [advance(builder, out, 16 * quarter, I32) for quarter in range(4)]
    KERNELS["portable"].multiply(builder, block, dim, [row], [sums], block)
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    graviton2 = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(cpu="neoverse-n1")
    assert "sdot" in graviton2.emit_assembly(binding.parse_assembly(str(module)))


def test_a_kernel_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(cpu, "supported_kernels", lambda: ("portable",))
    assert cpu.choose_kernel("auto") == "portable"
    with pytest.raises(AdloomError, match="cannot run; use auto or portable"):
        cpu.choose_kernel("avx2")
