"""The TPU's own compiler, run on programs written here and on a step traced by torch_xla. Nothing is executed."""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from fastai_xla.preflight.compiler import CHIPS, GiB, MiB, compile_for, donate, libtpu_flags, target

V5E_8 = target("v5e-8")


def doubling(mib, in_place=True):
    shape = f"tensor<{mib}x1024x256xf32>"
    text = f"""func.func @main(%arg0: {shape}) -> {shape} {{
      %0 = stablehlo.add %arg0, %arg0 : {shape}
      return %0 : {shape}
    }}"""
    return donate(text, [0] if in_place else []).encode()


def gram_sums(rows):
    "Small arguments and results, with `4 * rows**2` bytes of scratch between them."
    x, gram, sums = f"tensor<{rows}x128xf32>", f"tensor<{rows}x{rows}xf32>", f"tensor<{rows}xf32>"
    return f"""func.func @main(%x: {x}) -> {sums} {{
      %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [1] : ({x}, {x}) -> {gram}
      %1 = stablehlo.optimization_barrier %0 : {gram}
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1]
        : ({gram}, tensor<f32>) -> {sums}
      return %2 : {sums}
    }}""".encode()


@pytest.mark.parametrize("tpu", CHIPS.values(), ids=CHIPS)
@pytest.mark.libtpu
def test_capacity_is_where_the_compiler_gives_up(tpu):
    under, over = compile_for(tpu, [doubling(tpu.capacity // MiB + margin) for margin in (-32, 32)])
    assert under.fits and under.memory == pytest.approx(tpu.capacity - 32 * MiB, abs=4 * MiB)
    assert not over.fits and over.flops is None
    assert over.memory == pytest.approx(tpu.capacity + 32 * MiB, abs=8 * MiB)


@pytest.mark.libtpu
def test_memory_counts_outputs_and_scratch():
    programs = [doubling(10 * 1024, False), doubling(40 * 1024, False), gram_sums(2**15), gram_sums(2**17)]
    results = compile_for(V5E_8, programs)
    assert [(r.fits, round(r.memory / GiB)) for r in results] == [(False, 20), (False, 80), (True, 4), (False, 64)]
    assert results[2].flops == pytest.approx(2 * 128 * 2**30, rel=0.05)


TRACE = """
import json, torch, torch_xla
import torch_xla.core.xla_model as xm

device = torch_xla.device()
model = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 128)).to(device)
weights = list(model.parameters())
loss = model(torch.randn(128, 1024).to(device)).square().mean()
loss.backward()
xm.all_reduce(xm.REDUCE_SUM, [p.grad for p in weights], scale=1 / 8, pin_layout=False)
with torch.no_grad():
    for p in weights:
        p -= 0.1 * p.grad
outputs = [loss, *weights]
text, bytecode = xm.get_stablehlo(outputs), xm.get_stablehlo_bytecode(outputs).hex()
print(json.dumps([text, bytecode, "libtpu" in open("/proc/self/maps").read()]))
"""


@pytest.fixture(scope="module")
def traced():
    "A training step on one CPU device, where `xm.all_reduce` is traced only if XLA_ALWAYS_ALLREDUCE is set."
    offline = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_WORKER_HOSTNAMES": "localhost"}
    environment = os.environ | offline | {"PJRT_DEVICE": "CPU", "XLA_ALWAYS_ALLREDUCE": "1"}
    return json.loads(subprocess.check_output([sys.executable, "-c", TRACE], env=environment))


@pytest.mark.libtpu
def test_a_torch_xla_step_with_an_all_reduce_compiles(traced):
    text, bytecode, _ = traced
    assert "stablehlo.all_reduce" in text
    programs = [text.encode(), bytes.fromhex(bytecode), donate(text, range(100)).encode()]
    from_text, from_bytecode, donated = compile_for(V5E_8, programs)
    assert from_text.fits and from_text.seconds > 0
    assert from_bytecode.memory == from_text.memory
    first, second = 1024 * 2048, 2048 * 128
    assert from_text.flops == pytest.approx(2 * 128 * (2 * first + 3 * second), rel=0.05)
    assert from_text.memory - donated.memory == pytest.approx(4 * (first + second), rel=0.2)


def test_torch_xla_on_the_cpu_does_not_load_libtpu(traced):
    assert traced[2] is False


@pytest.mark.libtpu
def test_the_program_is_compiled_for_every_replica():
    program = b"""func.func @main(%x: tensor<128xf32>) -> tensor<1024xf32> {
      %0 = "stablehlo.all_gather"(%x) <{all_gather_dim = 0 : i64,
        replica_groups = dense<[[0, 1, 2, 3, 4, 5, 6, 7]]> : tensor<1x8xi64>}> : (tensor<128xf32>) -> tensor<1024xf32>
      return %0 : tensor<1024xf32>
    }"""
    assert compile_for(V5E_8, [program])[0].fits
    with pytest.raises(RuntimeError, match="(?is)v4-8.*replica"):
        compile_for(target("v4-8"), [program])


@pytest.mark.parametrize("tpu", CHIPS.values(), ids=CHIPS)
def test_the_flags_are_those_that_torch_xla_gives_a_real_run(tpu):
    source = ast.parse(Path(find_spec("torch_xla").origin).read_text())
    source.body = [node for node in source.body if isinstance(node, ast.FunctionDef)]
    environ, chip = {}, SimpleNamespace(version=lambda: int(tpu.name[1]))
    exec(compile(source, "torch_xla", "exec"), space := {"re": re, "os": SimpleNamespace(environ=environ), "tpu": chip})
    space["_setup_libtpu_flags"]()
    assert libtpu_flags(tpu) == environ["LIBTPU_INIT_ARGS"].split()


@pytest.mark.libtpu
def test_a_program_is_partitioned_among_the_chips():
    shape = "tensor<40960x1024x256xf32>"
    split = f"%arg0: {shape} " + '{mhlo.sharding = "{devices=[8,1,1]0,1,2,3,4,5,6,7}"}'
    program = doubling(40 * 1024, in_place=False).decode().replace(f"%arg0: {shape}", split)
    (result,) = compile_for(V5E_8, [donate(program, [0]).encode()], spmd=True)
    assert result.fits and round(result.memory / GiB) == 5


def test_donate_marks_only_the_chosen_arguments_of_main():
    text = (
        "func.func @main(%arg0: tensor<f32>, %arg1: tensor<2xcomplex<f32>> {a = 1}, %arg10: tensor<i32>) {\n"
        "func.func private @other(%arg1: tensor<f32>) {"
    )
    assert donate(text, [1]) == text.replace("{a = 1}", "{jax.buffer_donor = true, a = 1}")
    assert donate(text, [10]) == text.replace("<i32>", "<i32> {jax.buffer_donor = true}")


@pytest.mark.libtpu
def test_no_file_is_left_and_a_platforms_presets_are_ignored(tmp_path, monkeypatch):
    def libtpu_files():
        return {p: p.lstat().st_mtime_ns for p in [*Path("/tmp").glob("*tpu_*"), *Path("/tmp").glob("tpu_logs/*")]}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--no_such_flag=1")
    before = libtpu_files(), dict(os.environ)
    assert compile_for(V5E_8, [doubling(1)])[0].fits
    assert (libtpu_files(), dict(os.environ)) == before
    assert not list(tmp_path.iterdir())


@pytest.mark.libtpu
def test_a_bad_program_raises_the_compilers_message():
    with pytest.raises(RuntimeError, match="(?s)could not compile for a v5e-8.*nonsense"):
        compile_for(V5E_8, [b"nonsense"])


def test_a_compiler_that_is_killed_is_reported(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho last words >&2\nkill -9 $$\n")
    python.chmod(0o755)
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "never loaded.so"))
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(RuntimeError, match="(?s)status -9.*memory.*last words"):
        compile_for(V5E_8, [doubling(1)])


def test_missing_libtpu_gives_the_pip_command(monkeypatch):
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    monkeypatch.setattr("fastai_xla.preflight.compiler.find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="pip install .*libtpu=="):
        compile_for(V5E_8, [doubling(1)])


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=re.escape("v5e-1, v5e-8, v6e-1, v6e-8, v4-8")):
        target("v5")
