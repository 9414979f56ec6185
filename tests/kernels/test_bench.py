"""The kernel benchmark, as far as it runs without a GPU."""

import json
import math
import random
import subprocess
import sys
from dataclasses import replace

import attention_peers
import gated_delta_sweep
import model_shapes
import pytest
import run
import sweep
import table
import timing
import torch
from attention_check import SampledCheck
from attention_problem import Packed, Problem, launches
from attention_rows import AttentionRow
from library import Kernels
from manual import ROOT
from measure import measure
from nearby import draw_nearby
from peer_inputs import pages
from peers import PACKAGES, choose_peers
from row import DTYPES
from small_rows import shrink
from timing import Contender, Pace, race
from workloads import load_rows, make_row

CPU = torch.device("cpu")
ONCE = Pace(rounds=1)
SMALL = {
    "name": "small",
    "op": "attention",
    "device": "cpu",
    "q_lens": "2 x 40",
    "q_heads": 6,
    "kv_heads": 2,
    "head_dim": 16,
    "dtype": "f32",
}


@pytest.fixture(autouse=True)
def _quick_and_seeded(monkeypatch):
    monkeypatch.setattr(timing, "CPU_PAUSE_SECONDS", 0)
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def kernels():
    return Kernels(CPU)


def test_lengths_can_be_written_as_counts():
    row = load_rows()["mixed-prefill-decode"]
    assert row["q_lens"] == [512] + [1] * 31
    assert row["kv_lens"] == [2048] + [16384] * 31


def test_every_kind_of_row_passes_its_check(kernels):
    for name, row in load_rows().items():
        assert measure(shrink(row), kernels, [], ONCE).passed, name


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "window": (2, None), "softcap": 0.5},
        {"mask": (torch.arange(2 * 5 * 7).view(2, 1, 5, 7) % 3).bool()},
        {"mask": torch.arange(6 * 5 * 7.0).view(1, 6, 5, 7).sin()},
    ],
)
def test_the_sampled_rows_are_the_references(options):
    q, k, v = torch.randn(10, 6, 8), torch.randn(14, 2, 8), torch.randn(14, 2, 4)
    problem = Problem(q, k, v, [5, 5], [7, 7], **options)
    check, packed = SampledCheck(problem), Packed(problem, CPU)
    rows = zip(check.tokens.tolist(), check.heads.tolist(), strict=True)
    expected = [packed.reference(*divmod(token, 5), head)[0] for token, head in rows]
    torch.testing.assert_close(check.expected, torch.stack(expected), atol=1e-6, rtol=0)


def test_the_check_sees_an_error_in_a_long_sequence_beside_short_ones(kernels):
    lengths = {"q_lens": "200 x 1", "kv_lens": "100 x 1 + 1 x 4000 + 99 x 1", "dtype": "bf16"}
    row = make_row(SMALL | lengths, kernels)
    out = row.launches(kernels)()
    assert row.error(out) < row.tolerance
    out[100] *= 1.1
    assert row.error(out) > row.tolerance
    out[7, 0, 0] = torch.inf
    assert math.isnan(row.error(out))


def test_only_visible_scores_and_stored_bytes_count(kernels):
    fill = "0, and finfo.min above the diagonal"
    mask = {"dtype": "f32", "shape": [1, 1, 40, 40], "fill": fill}
    for options in {"mask": mask}, {"causal": True}:
        assert make_row(SMALL | options, kernels).flops() == pytest.approx(2 * 820 * 6 * 4 * 16)
    latent = make_row(SMALL | {"value_dim": 8, "values_are_keys": True}, kernels)
    assert latent.bytes() == 80 * (6 * 16 + 2 * 16 + 6 * 8) * 4


def test_values_that_are_keys_are_read_from_the_keys(kernels):
    q, k = torch.randn(1, 2, 16), torch.randn(1, 1, 16)
    problem = Problem(q, k, torch.zeros(1, 1, 8), [1], [1], values_are_keys=True)
    for paged in False, True:
        out = launches(problem, kernels, paged=paged)()
        torch.testing.assert_close(out, k[..., :8].expand(1, 2, 8))


def test_each_round_has_its_own_order():
    calls = []
    contenders = {name: Contender(lambda name=name: calls.append(name)) for name in "abc"}
    race(contenders, CPU, Pace(rounds=30))
    rounds = ["".join(calls[first : first + 3]) for first in range(3, len(calls), 3)]
    assert len(rounds) == 30
    assert {"".join(sorted(order)) for order in rounds} == {"abc"}
    assert len(set(rounds)) == 6


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("causal-8k", "cuDNN,FA2,FA3,FA4,FlashInfer-fa2,FlashInfer-fa3"),
        ("mixed-prefill-decode", "FA2,FA3,FA4,FlashInfer-fa2,FlashInfer-fa3"),
        ("sd-cross-d40", "cuDNN,FA2,FA4"),
        ("oss-window128", "Flex,FA4,FlashInfer-fa2,FlashInfer-fa3"),
        ("forks-64x32k", "FA2,FA3,FA4,FlashInfer-fa2,FlashInfer-fa3,FlashInfer-cascade"),
        ("mla-128h", "FA3,FlashMLA,FlashInfer-mla"),
        ("f32-causal-2k", "Efficient"),
    ],
)
def test_a_row_gets_the_peers_that_can_run_it(name, expected):
    row = load_rows()[name]

    def empty(heads, size=row["head_dim"]):
        return torch.empty(1, row[heads], size, dtype=DTYPES[row["dtype"]], device="meta")

    problem = Problem(
        empty("q_heads"),
        empty("kv_heads"),
        empty("kv_heads", row.get("value_dim", row["head_dim"])),
        row["q_lens"],
        row.get("kv_lens", row["q_lens"]),
        causal=row.get("causal", False),
        window=(row.get("window_left"), None),
        values_are_keys=row.get("values_are_keys", False),
        shared_keys=row.get("shared_keys", 0),
    )
    assert list(attention_peers.peers(problem)) == choose_peers(expected)


def test_a_peers_pages_hold_each_sequence_in_order():
    tokens = torch.randn(131, 2, 3, 4)
    pool, table = pages(tokens, [1, 130])
    assert (pool.shape, table.shape) == ((6, 64, 2, 3, 4), (2, 3))
    first, second = pool[table].flatten(1, 2)
    assert torch.equal(torch.cat([first[:1], second[:130]]), tokens)


def test_shapes_near_a_row_of_forks_share_only_keys_that_all_have(kernels):
    forks = SMALL | {"paged": True, "q_lens": [1, 1], "kv_lens": [129, 200], "shared_keys": 128}
    for seed in range(6):
        assert measure(draw_nearby(forks, seed), kernels, [], ONCE).passed


def test_peers_are_chosen_by_library_or_variant():
    assert choose_peers("fla,flashinfer-GDN") == ["fla-chunk", "fla-recurrent", "FlashInfer-gdn"]
    with pytest.raises(ValueError, match="'FA5' is not a peer; choose from cuDNN"):
        choose_peers("FA3,FA5")


def test_a_missing_failing_or_wrong_peer_is_named_and_does_not_count(kernels, monkeypatch):
    real = AttentionRow.peers
    others = {
        "FA2": lambda: Contender(lambda: torch.zeros(80, 6, 16)),
        "FA3": lambda: __import__("no_such_peer"),
        "FA4": lambda: Contender(lambda: 1 / 0),
    }
    monkeypatch.setattr(AttentionRow, "peers", lambda row: others | real(row))
    result = measure(SMALL, kernels, PACKAGES, ONCE)
    assert result.absent == {
        "FA2": "wrong: error 1.0e+00 against the reference",
        "FA3": "missing: No module named 'no_such_peer' (pip install fa3_fwd)",
        "FA4": "failed: ZeroDivisionError: division by zero",
    }
    times = result.milliseconds
    assert (list(times), result.fastest_peer) == (["attnd", "PyTorch"], "PyTorch")
    assert result.speedup == pytest.approx(times["PyTorch"] / times["attnd"])
    assert table.format_result(result).endswith("FA3 missing, FA4 failed, FA2 wrong")


def bench(monkeypatch, *arguments):
    rows = {name: SMALL | {"name": name} for name in ("step-a", "step-b", "other")}
    monkeypatch.setattr(run, "load_rows", lambda: rows)
    monkeypatch.setattr(sys, "argv", ["run.py", "--rounds=1", *arguments])
    return run.main()


def test_rows_are_chosen_by_pattern_and_take_a_line_each(monkeypatch, capsys, tmp_path):
    path = tmp_path / "rows.json"
    assert bench(monkeypatch, "step-*", f"--json={path}", "step-a") == 0
    header, *lines, _hardware = capsys.readouterr().out.splitlines()
    assert "plan us" in header
    assert [line.split()[0] for line in lines] == ["step-a", "step-b"]
    results = json.loads(path.read_text())
    assert [result["row"] for result in results] == ["step-a", "step-b"]
    assert all(result["planning_microseconds"] > 0 for result in results)


def test_a_wrong_row_fails_the_run_and_shows_no_time(monkeypatch, capsys):
    monkeypatch.setattr(AttentionRow, "launches", doubled(AttentionRow.launches))
    assert bench(monkeypatch, "--no-peers") == 1
    assert capsys.readouterr().out.count("WRONG: error") == 3


def doubled(real):
    def with_other_values(row, kernels):
        row._problem = replace(row._problem, v=2 * row._problem.v)
        return real(row, kernels)

    return with_other_values


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("decode-*", "'decode-*' matches no row"),
        ("--peers=FA5", "'FA5' is not a peer"),
        ("--block=0", "must be a positive time"),
        ("--rounds=0", "must be at least 1"),
    ],
)
def test_a_bad_argument_is_named(monkeypatch, capsys, argument, message):
    with pytest.raises(SystemExit):
        bench(monkeypatch, argument)
    assert message in capsys.readouterr().err


def test_the_sweep_is_seeded_and_covers_its_ranges():
    rows = [model_shapes.draw_shape(0, index) for index in range(200)]
    assert rows[7] == model_shapes.draw_shape(0, 7) != model_shapes.draw_shape(1, 7)
    assert {1, 3, 7, 64} <= {row["q_heads"] // row["kv_heads"] for row in rows}
    assert {40, 256} <= {row["head_dim"] for row in rows}
    assert len({(row["dtype"], row["paged"], row["causal"]) for row in rows}) == 8
    for lengths, most in [
        ([max(row["q_lens"]) for row in rows], 8192),
        ([max(row["kv_lens"]) for row in rows], 256 << 10),
        ([len(row["q_lens"]) for row in rows], 256),
    ]:
        assert min(lengths) == 1
        assert most / 2 < max(lengths) <= most
    for row in rows:
        pairs = list(zip(row["q_lens"], row["kv_lens"], strict=True))
        assert sum(4 * q * k for q, k in pairs) * row["q_heads"] * row["head_dim"] <= 1e13
        assert not row["causal"] or all(q <= k for q, k in pairs)


def test_the_gated_delta_sweep_is_seeded_and_its_rows_are_right(kernels):
    rows = [gated_delta_sweep.draw_shape(0, index) for index in range(200)]
    assert rows[7] == gated_delta_sweep.draw_shape(0, 7) != gated_delta_sweep.draw_shape(1, 7)
    lengths = [max(row["lens"]) for row in rows]
    assert min(lengths) == 1
    assert max(lengths) > 16 << 10
    unequal = next(row for row in rows if row["per_channel"] and row["head_dim"] < row["value_dim"])
    assert measure(shrink(unequal), kernels, [], ONCE).passed


def test_the_summary_and_the_heat_map_show_the_worst_shape(kernels, tmp_path):
    row = SMALL | {"q_lens": [2], "kv_lens": [100]}
    result = measure(row, kernels, PACKAGES, ONCE)
    results = [replace(result, row=f"at-{speed}", speedup=speed) for speed in (2.5, 0.4, None)]
    lines = sweep.summarize(results, 0.85).splitlines()
    assert lines[0] == "3 shapes: 0 wrong, 1 with no peer"
    assert lines[1].startswith("geometric mean 1.00x, and 1 under 0.85x")
    assert lines[2].startswith("at-0.4")

    path, svg = tmp_path / "sweep.json", tmp_path / "sweep.svg"
    path.write_text(json.dumps([vars(each) for each in results]))
    subprocess.run([sys.executable, ROOT / "bench/plots/attention_sweep.py", path, svg], check=True)
    assert ">0.40x<" in svg.read_text()
    assert ">of 2<" in svg.read_text()


def test_the_chart_of_rows_shows_right_results_beside_other_libraries(kernels, tmp_path):
    result = vars(measure(SMALL | {"q_lens": [40]}, kernels, PACKAGES, ONCE))
    results = [
        result | {"row": "slower", "speedup": 0.9, "fastest_peer": "cuDNN-bhld"},
        result | {"row": "beside-ourselves", "fastest_peer": "attnd16"},
        result | {"row": "wrong", "errors": {"attnd": 1}},
    ]
    path, svg = tmp_path / "rows.json", tmp_path / "rows.svg"
    path.write_text(json.dumps(results))
    subprocess.run([sys.executable, ROOT / "bench/plots/rows.py", path, svg], check=True)
    shown = [
        text in svg.read_text() for text in (">slower<", ">0.90x cuDNN<", "ourselves", "wrong")
    ]
    assert shown == [True, True, False, False]
