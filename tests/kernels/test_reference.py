"""The C++ float64 references, which judge every other kernel, against PyTorch."""

import inspect
import random
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "bench" / "kernels"), str(ROOT / "tests" / "python")]

import oracle  # noqa: E402
import softmax_problem  # noqa: E402
from attention_problem import Packed, Problem, launches  # noqa: E402
from gated_delta_problem import GatedDelta, PackedDelta, delta_launches  # noqa: E402
from library import Kernels  # noqa: E402

CPU = torch.device("cpu")
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def reference():
    def attend(q, k, v, mask=None, **options):
        mask = None if mask is None else mask[None]
        packed = Packed(Problem(q, k, v, [len(q)], [len(k)], mask, **options), CPU)
        rows = [
            packed.reference(0, query, head)
            for query in range(len(q))
            for head in range(q.shape[1])
        ]
        out = torch.stack([out for out, _ in rows]).unflatten(0, q.shape[:2])
        return out, torch.tensor([lse for _, lse in rows], dtype=torch.float64).view(q.shape[:2])

    return attend


def draw_tensors(draw):
    kv_heads, group = draw.randint(1, 3), draw.randint(1, 3)
    q_len, kv_len, key_size, value_size = (draw.randint(1, 20) for _ in range(4))
    dtype = draw.choice(FLOATS)
    torch.manual_seed(draw.getrandbits(32))
    return (
        torch.randn(q_len, kv_heads * group, key_size).to(dtype),
        torch.randn(kv_len, kv_heads, key_size).to(dtype),
        torch.randn(kv_len, kv_heads, value_size).to(dtype),
    )


def draw_mask(draw, q, k):
    shape = [draw.choice([1, full]) for full in (q.shape[1], len(q), len(k))]
    visible = torch.rand(shape) < 0.7
    if draw.random() < 0.5:
        return visible
    return torch.randn(shape).masked_fill(~visible, -torch.inf).to(draw.choice(FLOATS))


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_scaled_dot_product_attention(reference, seed):
    draw = random.Random(seed)
    q, k, v = draw_tensors(draw)
    causal = seed % 3 == 0
    mask = draw_mask(draw, q, k) if seed % 3 == 1 else None
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (q, k, v)),
        attn_mask=None if mask is None else oracle.exact(mask),
        is_causal=causal,
        scale=0.375,
        enable_gqa=True,
    )
    out, _ = reference(q, k, v, mask, causal=causal, q_offset=0, scale=0.375)
    torch.testing.assert_close(out, expected.transpose(0, 1), rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(100))
def test_every_option_agrees_with_the_formulas_in_pytorch(reference, seed):
    draw = random.Random(seed)
    q, k, v = draw_tensors(draw)
    candidates = {
        "mask": draw_mask(draw, q, k),
        "causal": True,
        "q_offset": draw.randint(-5, 20),
        "window": (draw.choice([None, 0, 4]), draw.choice([None, 0, 3])),
        "softcap": draw.choice([0.5, 30.0]),
        "alibi_slopes": torch.rand(q.shape[1]),
        "max_bias": 8.0,
        "sinks": torch.randn(q.shape[1]),
    }
    options = {name: value for name, value in candidates.items() if draw.random() < 0.5}
    # Exact in float32, which is how the kernels take it.
    options["scale"] = draw.randint(-2, 8) / 8
    torch.testing.assert_close(
        reference(q, k, v, **options), oracle.attention(q, k, v, **options), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("paged", [False, True])
def test_the_benchmark_runs_ragged_attention_with_padded_heads(paged):
    torch.manual_seed(0)
    q, k, v = torch.randn(5, 4, 6), torch.randn(2200, 2, 6), torch.randn(2200, 2, 3)
    problem = Problem(q, k, v, [3, 2], [70, 2130], causal=True)
    parts = zip(q.split([3, 2]), k.split([70, 2130]), v.split([70, 2130]), strict=True)
    expected = torch.cat([oracle.attention(*part, causal=True)[0] for part in parts])
    ours = launches(problem, Kernels(CPU), paged=paged)
    ours().fill_(torch.nan)
    assert oracle.relative_error(ours(), expected) < 1e-5


def draw_view(draw, shape):
    """Normal values of any dtype, whose axes lie in memory in any order."""
    order = draw.sample(range(4), 4)
    stored = torch.randn([shape[axis] for axis in order]).to(draw.choice(FLOATS))
    return stored.permute([order.index(axis) for axis in range(4)])


@pytest.mark.parametrize("seed", range(24))
def test_softmax_agrees_with_torch_softmax(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape, axis = [draw.randint(1, 9) for _ in range(4)], seed % 4
    x = draw_view(draw, shape)
    mask = draw_view(draw, [draw.choice([1, full]) for full in shape])
    out = softmax_problem.reference(softmax_problem.Softmax(x, mask, 0.375, axis=axis))
    expected = torch.softmax(0.375 * x.double() + mask.double(), axis)
    torch.testing.assert_close(out, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("seed", range(60))
def test_every_softmax_option_agrees_with_the_formulas_in_pytorch(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape, axis = [6, 6, draw.randint(1, 5), draw.randint(1, 33)], seed % 4
    x = draw_view(draw, shape)
    mask_shape = [draw.choice([1, 2, 3, 6]) for _ in range(2)]
    mask_shape += [draw.choice([1, full]) for full in shape[2:]]
    visible = torch.rand(mask_shape) < 0.7
    options = {
        "mask": draw.choice(
            [None, visible, draw_view(draw, mask_shape).masked_fill(~visible, -torch.inf)]
        ),
        "scale": draw.randint(-2, 8) / 8,
        "max_bias": draw.choice([0.0, 8.0]),
        "sinks": None if axis == 1 else draw.choice([None, torch.randn(6)]),
        "axis": axis,
    }
    out = softmax_problem.reference(softmax_problem.Softmax(x, **options))
    torch.testing.assert_close(out, oracle.softmax(x, **options), rtol=1e-12, atol=0)


def gated_delta_reference(problem):
    """out and the state of a problem's one sequence."""
    packed = PackedDelta(problem, CPU)
    _, state_heads, _, value_size = problem.state_shape
    heads = max(problem.q.shape[1], state_heads)
    outs, states = zip(
        *(packed.reference(0, head, range(value_size)) for head in range(heads)),
        strict=True,
    )
    return torch.stack(outs, 1), torch.stack(states[:: heads // state_heads])


@pytest.mark.parametrize("seed", range(60))
def test_every_gated_delta_option_agrees_with_the_formulas_in_pytorch(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    q_heads, k_heads, v_heads = (draw.choice([1, 2, 4]) for _ in range(3))
    length, key_size, value_size = (draw.randint(1, 20) for _ in range(3))
    heads, dtype = max(k_heads, v_heads), draw.choice(FLOATS)

    def gate(*channels):
        return torch.rand(length, draw.choice([1, heads]), *channels).to(draw.choice(FLOATS))

    tensors = (
        torch.randn(length, q_heads, key_size).to(dtype),
        torch.nn.functional.normalize(torch.randn(length, k_heads, key_size), dim=-1).to(dtype),
        torch.randn(length, v_heads, value_size).to(dtype),
        draw.choice([None, -gate(), -gate(key_size)]),
        draw.choice([None, gate(), gate()]),
    )
    options = {
        "scale": draw.randint(1, 8) / 8,
        "l2norm": draw.random() < 0.5,
        "token_mask": draw.choice([None, torch.rand(length) < 0.7]),
        "delta": draw.random() < 0.7,
    }
    state = draw.choice([None, torch.randn(heads, key_size, value_size)])
    problem = GatedDelta(*tensors, [length], None if state is None else state[None], **options)
    torch.testing.assert_close(
        gated_delta_reference(problem),
        oracle.gated_delta(*tensors, initial_state=state, **options),
        rtol=0,
        atol=1e-12,
    )


@pytest.mark.parametrize("form", ["recurrent", "chunk"])
@pytest.mark.parametrize("with_state", [False, True])
def test_gated_delta_agrees_with_qwen3_next_in_transformers(form, with_state):
    pytest.importorskip("transformers", minversion="5.27")
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    # The wrapper would call flash-linear-attention where that is installed.
    rule = inspect.unwrap(getattr(qwen, f"torch_{form}_gated_delta_rule"))
    torch.manual_seed(0)
    length = 150
    q, k, v = torch.randn(length, 2, 64), torch.randn(length, 2, 64), torch.randn(length, 4, 48)
    g, beta = -torch.rand(length, 4) / 4, torch.rand(length, 4)
    state = torch.randn(1, 4, 64, 48) if with_state else None
    expected = rule(
        *(x[None] for x in (q, k, v, g, beta)),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    problem = GatedDelta(q, k, v, g, beta, [length], state, l2norm=True)
    out, states = delta_launches(problem, Kernels(CPU))()
    for results in gated_delta_reference(problem), (out, states[0]):
        for result, theirs in zip(results, expected, strict=True):
            assert oracle.relative_error(result, theirs[0].double()) < 2e-5
