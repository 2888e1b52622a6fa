import json
import re

import jax
import pytest
from voltur import _plan
from voltur._bench import (
    alphafold_workloads,
    framework_workloads,
    matmul_workloads,
    program_workloads,
    timing,
    workloads,
)
from voltur._cli import bench, check, demo, field_report, main
from voltur._testing import oracle
from voltur._testing.transformer import Transformer

from tools import figures, growth


def test_demo_without_a_gpu_says_so(pretend, capsys):
    pretend()
    assert main.main(["demo", "--residues", "12", "--rows", "6"]) == 0
    output = capsys.readouterr().out
    assert "No GPU" in output
    assert "| sm75-host  | yes" in output
    assert re.search(r"\| accelerate, sm75-host +\| yes", output)


def test_demo_fails_on_a_large_error(monkeypatch, capsys):
    monkeypatch.setattr(demo, "TOLERANCE", 1e-5)
    assert main.main(["demo", "-i", "sm80-host", "--residues", "12", "--rows", "6"]) == 1
    assert "FAILED" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("part", "factor"), [("result", 1.002), ("result", float("nan")), ("scale", 1.005)]
)
def test_check_fails_on_a_mismatch(monkeypatch, capsys, part, factor):
    norms = {label: s for label, s in check.samples().items() if "RMS norm, f" in label}
    right = oracle.vjp

    def wrong(*args):
        result, pull_back = right(*args)
        if part == "result":
            return factor * result, pull_back
        return result, lambda y: pull_back(y) | {part: factor * pull_back(y)[part]}

    monkeypatch.setattr(check, "samples", lambda: norms)
    monkeypatch.setattr(oracle, "vjp", wrong)
    assert main.main(["check", "-i", "sm75-host"]) == 1
    assert "2 of 2 cases FAILED" in capsys.readouterr().out


def test_check_reaches_every_handler(host):
    reached = set()
    for sample in check.samples().values():
        result = jax.eval_shape(sample.call("xla"), sample.arrays)
        program = jax.jit(sample.program(host.name, sample.differentiable))
        text = program.lower(sample.arrays, result).as_text()  # where a matmul takes its route
        reached |= set(re.findall(r"sm75_host_(\w+)_v\d", text))
    assert reached == set(_plan.HANDLERS)


def test_bench_writes_a_table_and_json(host, pretend, monkeypatch, tmp_path, capsys):
    pretend()
    small = {
        "attention": lambda: workloads.attention(3, 2, 24, 8),
        "norm": lambda: workloads.layer_norm(40, 64),
        "gated": lambda: workloads.gated_dual_proj(40, 16, 32, for_triangle=True),
        "attention, f+b": lambda: workloads.attention(3, 2, 24, 8, backward=True),
        "causal, f+b": lambda: workloads.causal_attention(1, 2, 80, 8, backward=True),
        "norm, backward": lambda: workloads.layer_norm_backward(40, 64),
        "gated, f+b": lambda: workloads.gated_dual_proj(40, 16, 32, backward=True),
        "transition": lambda: alphafold_workloads.module("transition", 40, 16, 32),
    }
    for name, value in {"WORKLOADS": small, "COPY_BYTES": 2**16, "MATRIX_SIZE": 64}.items():
        monkeypatch.setattr(bench, name, value)
    monkeypatch.setattr(timing, "BATCH_SECONDS", 0)
    path = tmp_path / "bench.json"
    assert main.main(["bench", "-i", host.name, "--json", str(path)]) == 0
    report, (output, progress) = json.loads(path.read_text()), capsys.readouterr()
    assert list(report["results"]) == list(small)
    for row in report["results"].values():
        ours = row["voltur"][host.name]
        assert 0 < ours["error"] < 1e-3
        assert ours["speedup"]["XLA"] == pytest.approx(row["peer_ms"]["XLA"] / ours["ms"])
    assert output == f"{bench.render(report)}\n\n{field_report.render(report, {})}\n"
    assert "3/8 gated" in progress


def test_bench_outlives_a_full_card_and_ends_with_lines_to_paste(host, monkeypatch, capsys):
    def too_large():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nmore")

    small = {"large": too_large, "norm": lambda: workloads.layer_norm(40, 64)}
    for name, value in {"WORKLOADS": small, "COPY_BYTES": 2**16, "MATRIX_SIZE": 64}.items():
        monkeypatch.setattr(bench, name, value)
    monkeypatch.setattr(timing, "BATCH_SECONDS", 0)
    assert main.main(["bench", "-i", host.name, "--json"]) == 1
    output, rest = capsys.readouterr()
    ours, lines = json.loads(output)["results"]["norm"]["voltur"][host.name], rest.split("```")[1]
    assert f"  norm: {ours['ms']:.3f} ms, {ours['speedup']['XLA']:.2f}x XLA" in lines
    assert lines.endswith("Failed: large: RESOURCE_EXHAUSTED: Out of memory\n")


def test_a_whole_runs_report_is_short_and_shows_the_worst():
    report = json.loads((figures.DOCS / "bench.json").read_text())
    rows = {x: row["voltur"]["sm75"] for x, row in report["results"].items()}
    report["results"] = {x: {"voltur": {"sm75": own}} for x, own in rows.items()}
    rows["layer norm 589824x256"]["error"] = float("nan")
    rows["layer norm 589824x384"]["speedup"]["XLA"] = 0.01
    lines = field_report.render(report, {})
    assert len(lines.splitlines()) < 20
    assert re.search("589824x384: .*0.01x XLA.*589824x256: .*error nan", lines, re.S)


@pytest.mark.parametrize(
    ("make", "peers"),
    [
        (
            lambda: matmul_workloads.matmul("brd,cbd->brc", "float32", b=2, r=20, d=16, c=12),
            ["legacy XLA", "float16"],
        ),
        (
            lambda: matmul_workloads.float32_attention(2, 24, 2, 8, True),
            ["legacy XLA", "sm75-host, float16"],
        ),
        *(
            (
                lambda kind=kind: program_workloads.program(
                    Transformer(1, 24, 32, 2, 1, 32, 1, kind), "float32"
                ),
                ["legacy XLA", "sm75-host, float16"],
            )
            for kind in ("decoder", "decoding")
        ),
    ],
    ids=["matmul", "attention", "decoder", "decoding"],
)
def test_float32_is_held_against_legacy_xla_and_float16(host, monkeypatch, make, peers):
    monkeypatch.setattr(timing, "BATCH_SECONDS", 0)
    ceilings = {"copy_bytes_per_second": 1, "matrix_flops": 1}
    ours = bench._measure(make(), [host.name], ceilings)["voltur"][host.name]
    assert list(ours["speedup"]) == peers
    assert 0 < ours["error"] < 1e-3


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda form=form: framework_workloads.causal(
                form, 8, backward=form == "dropout", shape=(2, 40, 2)
            )
            for form in ("mask", "additive mask", "soft cap", "dropout", "8 segments")
        ),
        lambda: framework_workloads.float32_bias(12),
        lambda: framework_workloads.decoding(1, "bfloat16", keys=256),
    ],
)
def test_the_forms_of_frameworks_are_right_and_have_a_peer(host, monkeypatch, make):
    monkeypatch.setattr(timing, "BATCH_SECONDS", 0)
    ceilings = {"copy_bytes_per_second": 1, "matrix_flops": 1}
    ours = bench._measure(make(), [host.name], ceilings)["voltur"][host.name]
    assert len(ours["speedup"]) == 1
    assert 0 < ours["error"] < oracle.TOLERANCE[make().args[0].dtype.name]


def test_the_survey_of_matmuls_runs_only_by_name():
    survey = bench.select(["survey"])
    assert len(survey) == 120
    assert not set(survey) & set(bench.select([]))


def test_growth_measures_both_sizes(host, monkeypatch):
    monkeypatch.setattr(timing, "BATCH_SECONDS", 0)
    series = growth.Series("", lambda n: workloads.attention(n, 1, 24, 8, backward=True), 16)
    (seconds, megabytes), (longer, more) = growth.measure(series, host.name)
    assert seconds > 0
    assert longer > 0
    assert 5 * megabytes < more < 11 * megabytes
    assert f"| {more:.1f} " in growth.render([series], host.name)


@pytest.mark.parametrize(("capability", "timed"), [(70, ["sm70"]), (90, [])])
def test_bench_does_not_time_an_emulated_instruction(pretend, capability, timed):
    pretend(("a card", capability))
    assert bench._worth_timing("attention 384x4x384x32", ["sm70"]) == timed
    assert bench._worth_timing("layer norm 589824x64", ["sm70"]) == ["sm70"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench"], "no NVIDIA GPU"),
        (["check"], "no NVIDIA GPU"),
        (["bench", "softmax"], "no workload's name holds 'softmax'"),
        (["bench", "-i", "sm75-host", "--json", "/no/such/folder/x.json"], "No such file"),
        (["demo", "--residues", "2"], "at least 4 residues"),
    ],
)
def test_errors_are_one_line(pretend, capsys, arguments, message):
    pretend()
    assert main.main(arguments) == 1
    assert message in capsys.readouterr().err
