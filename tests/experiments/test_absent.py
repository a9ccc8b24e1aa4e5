"""The counts read from compiled programs, and the check on them. No compiler is loaded."""

import importlib.metadata
import os
from collections import Counter
from types import SimpleNamespace

import jax
import pytest

from experiments.benchmarks import networks
from experiments.benchmarks.absent import __main__ as command
from experiments.benchmarks.absent import devices, hlo, results
from experiments.benchmarks.absent.results import Counts
from experiments.benchmarks.rows import Network
from normjax._jax import programs

PROGRAM = """
%quarter (a: bf16[8,16], b: f32[8]) -> f32[8] {
  %a = bf16[8,16]{1,0} parameter(0)
  %b = f32[8]{0} parameter(1)
  %wide = f32[8,16]{1,0} convert(%a)
  %part = f32[8,4]{1,0} slice(%wide), slice={[0:8], [0:4]}
  ROOT %sum = f32[8]{0} reduce(%part, %b), dimensions={1}, to_apply=%add
}

%inner (c: f32[8]) -> pred[8] {
  %c = f32[8]{0} parameter(0)
  ROOT %finite = pred[8]{0:S(1)} is-finite(%c), backend_config={"estimated_cycles":"30"}
}

ENTRY %main (x: bf16[8,16], y: f32[8]) -> (pred[8]) {
  %x = bf16[8,16]{1,0} parameter(0)
  %y = f32[8]{0} parameter(1)
  %sums = f32[8]{0} fusion(%x, %y), calls=%quarter, backend_config={"estimated_cycles":"500"}
  %start = f32[8]{0} all-reduce-start(%sums), to_apply=%add
  %pooled = f32[8]{0} all-reduce-done(%start)
  %called = pred[8]{0:S(1)} call(%pooled), to_apply=%inner
  ROOT %all = (pred[8]{0:S(1)}) tuple(%called)
}
"""
LOOP = """
%double_row (rows: f32[6,8], i: s32[]) -> f32[6,8] {
  %rows = f32[6,8]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %zero = s32[] constant(0)
  %row = f32[1,8]{1,0} dynamic-slice(%rows, %i, %zero), dynamic_slice_sizes={1,8}
  %twice = f32[1,8]{1,0} add(%row, %row)
  ROOT %updated = f32[6,8]{1,0} dynamic-update-slice(%rows, %twice, %i, %zero)
}

%trip (carry: (s32[], f32[6,8])) -> (s32[], f32[6,8]) {
  %carry = (s32[], f32[6,8]{1,0}) parameter(0)
  %index = s32[] get-tuple-element(%carry), index=0
  %stack = f32[6,8]{1,0} get-tuple-element(%carry), index=1
  %doubled = f32[6,8]{1,0} fusion(%stack, %index), kind=kLoop, calls=%double_row
  ROOT %next = (s32[], f32[6,8]{1,0}) tuple(%index, %doubled)
}

ENTRY %main (start: (s32[], f32[6,8])) -> (s32[], f32[6,8]) {
  %start = (s32[], f32[6,8]{1,0}) parameter(0)
  ROOT %end = (s32[], f32[6,8]{1,0}) while(%start), body=%trip, c={"known_trip_count":{"n":"6"}}
}
"""
ROW = "layer 8192x4096 bfloat16, training"


def test_counts():
    program = hlo.Program(PROGRAM)
    # The fusion reads a quarter of x's 256 bytes and all of y. On-chip memory is free.
    assert list(program.kernels()) == [
        ("%sums", 64 + 32 + 32, 500),
        ("%pooled", 32, 0),
        ("%finite", 32, 30),
    ]
    assert program.collectives() == 1


def test_a_kernel_pays_once_for_each_array_that_it_reads():
    program = """
ENTRY %main (pair: (f32[8], f32[64])) -> f32[8] {
  %pair = (f32[8]{0}, f32[64]{0}) parameter(0)
  ROOT %square = f32[8]{0} multiply(%pair#0, %pair#0)
}
"""
    assert list(hlo.Program(program).kernels()) == [("%square", 32 + 32, 0)]


def test_a_loop_counts_once_for_each_trip_and_moves_only_its_slices():
    # Each trip reads the index and a row of 32 bytes, and writes that row in place.
    assert list(hlo.Program(LOOP).kernels()) == [("%doubled", 4 + 32 + 32, 0)] * 6


def test_a_loop_of_unknown_length_is_refused_rather_than_counted_once():
    with pytest.raises(ValueError, match="while"):
        list(hlo.Program(LOOP.replace("known_trip_count", "other")).kernels())


def test_the_table_gives_ratios_and_their_means():
    contenders = ["flax", "normjax", "rewritten"]
    job = results.Job(Network("mlp", (4, 8)), "training")
    first = {"flax": Counts(1, 2.0, 8, 4, 0), "normjax": Counts(1, 1.0, 6, 1, 0)}
    second = first | {"normjax": Counts(1, 4.0, 6, 4, 0), "rewritten": "ValueError"}
    assert results.cells(job, first, contenders)[2:] == ["0.500 / 0.750 / 0.250", "-", ""]
    assert results.cells(job, second, contenders)[3] == "failed"
    means = results.mean_cells([first, second], contenders)
    assert means[2:4] == ["1.000 / 0.750 / 0.500", "- / - / -"]
    assert len(means) == len(results.header(contenders))


def test_a_limit_may_name_its_contender():
    flax = Counts(1, 2.0, 8, 4, 0)
    result = {"flax": flax, "normjax": flax, "rewritten": flax._replace(cost=3.0)}
    (breach,) = results.breaches(result, {"cost": 1.1, "rewritten_cost": 1.1})
    assert breach.startswith("rewritten_cost is 1.500")


@pytest.mark.parametrize("scanned", [False, True])
def test_the_checkpointed_peer_repeats_norms_but_no_convolution(scanned):
    def count(contender, scanned):
        network = Network("modulated", (2, 4, 4, 32), blocks=1, scanned=scanned)
        step, types = networks.training_step(network, contender)
        return Counter(each.primitive.name for each in programs.walk(jax.make_jaxpr(step)(types)))

    plain, checkpointed = count("flax", False), count("checkpointed", scanned)
    assert checkpointed["conv_general_dilated"] == plain["conv_general_dilated"]
    assert checkpointed["rsqrt"] == plain["rsqrt"] + 2
    assert checkpointed["scan"] == 2 * scanned


@pytest.mark.parametrize(
    ("ours", "status"),
    [
        (Counts(9, 8.3, 100, 0, 0), 0),
        (Counts(9, 8.5, 100, 0, 0), 1),
        (Counts(9, 8.0, 101, 0, 0), 1),
        ("ValueError: it does not compile", 1),
    ],
)
def test_the_check_fails_past_a_limit(ours, status, tmp_path, monkeypatch):
    def tabulated(device, jobs, options):
        assert (device, [job.name for job in jobs]) == ("h100", [ROW])
        yield jobs[0], {"flax": Counts(8, 8.0, 100, 0, 0), "normjax": ours}

    monkeypatch.setattr(devices, "unavailable", lambda device: None)
    monkeypatch.setattr(command, "_tabulated", tabulated)
    (tmp_path / "limits.toml").write_text(f'h100."{ROW}" = {{ cost = 1.05, memory = 1 }}')
    assert command.main(["--check", str(tmp_path / "limits.toml")]) == status


@pytest.mark.parametrize(
    "text", ['h100."layer 1x1".cost = 1', f'h100."{ROW}".speed = 1', f'a100."{ROW}".cost = 1']
)
def test_a_limit_that_would_check_nothing_is_refused(text, tmp_path, capsys):
    (tmp_path / "limits.toml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        command.main(["--check", str(tmp_path / "limits.toml")])
    assert "names no device, row or count" in capsys.readouterr().err


def test_the_recorded_limits_name_rows_of_both_devices(capsys):
    assert command.main(["--check", "--list"]) == 0
    assert {line.split(":")[0] for line in capsys.readouterr().out.splitlines()} == {"h100", "v5e"}


def test_a_part_that_cannot_run_is_skipped_and_says_so(tmp_path, monkeypatch, capsys):
    libtpu = SimpleNamespace(name="libtpu", version="1")
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: [libtpu])
    monkeypatch.setenv("PATH", str(tmp_path))
    assert command.main(["--check"]) == 1
    printed = capsys.readouterr()
    assert "Skipped: JAX's CUDA plugin is missing" in printed.out
    assert "Skipped: libtpu is loaded only without a network" in printed.out
    assert "Nothing was measured" in printed.err


@pytest.mark.parametrize(("user", "flag"), [(0, "-n"), (1000, "-rn")])
def test_libtpu_gets_no_network(user, flag, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert devices.launcher(devices.V5E) == ["unshare", flag]
