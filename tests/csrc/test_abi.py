"""The contract between the host and the kernels, and the switches that show it."""

import ast
import dataclasses
import graphlib
import importlib.util
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import ALONE, IN_PLACE, PAIR, assert_round_trip, batches, join, send_all
from processes import ROOT, run
from shims import assert_exact, local_shims, trips_for

from ll_ep._abi import structs
from ll_ep._abi.config import symbols_of
from ll_ep._abi.layout import HeapLayout
from ll_ep._abi.shape import LIMITS
from ll_ep._abi.topology import ALL_MAPPED, DIRECT, relayed
from ll_ep._jit import Program, cache, cpu
from ll_ep._jit.base import CSRC


def compiler_errors(config, source, folder):
    (folder / "config.h").write_text(config)
    flags = ["-std=c++17", "-fsyntax-only", "-xc++", f"-I{folder}", f"-I{CSRC}"]
    unit = f'#include "{source}"'
    result = subprocess.run(
        [*cpu.compiler(), *flags, "-"], input=unit, text=True, capture_output=True
    )
    return result.stderr if result.returncode else ""


@pytest.mark.parametrize(
    ("limit", "value", "field"),
    [
        ("max_tokens", 16384, "dispatch_tag::TOKENS"),
        ("top_k", 64, "dispatch_tag::ENTRIES"),
        ("num_experts", 2**16, "entry::EXPERT"),
        ("world_size", 4096, "address::RANK"),
    ],
)
def test_a_limit_that_outgrows_its_bits_does_not_compile(
    tmp_path, monkeypatch, limit, value, field
):
    monkeypatch.setitem(LIMITS, limit, value)
    config = Program(HeapLayout(PAIR)).config("cpu")
    assert f"{field} cannot hold" in compiler_errors(config, "routing/routes.h", tmp_path)


def test_a_struct_that_differs_between_the_languages_does_not_compile(tmp_path, monkeypatch):
    monkeypatch.setitem(structs.Routes.cpp_types, "id_bytes", "u16")
    config = Program(HeapLayout(PAIR)).config("cpu")
    assert "is_laid_out" in compiler_errors(config, "config.h", tmp_path)


def test_each_header_compiles_alone(tmp_path):
    config = Program(HeapLayout(PAIR, relayed(1))).config("cpu")
    foreign = ("cuda", "hip", "gpu", "nvshmem", "ibgda", "mlx5", "rocshmem", "openshmem")
    headers = [path for path in CSRC.rglob("*.h") if not path.name.startswith(foreign)]

    def errors(header):
        (folder := tmp_path / header.parent.name / header.stem).mkdir(parents=True)
        return compiler_errors(config, header, folder)

    with ThreadPoolExecutor(2) as pool:
        assert len(headers) > 30 and list(filter(None, pool.map(errors, headers))) == []


def test_one_program_serves_every_cap(device, rng, monkeypatch):
    for options in (
        {},
        {"topology": relayed(1)},
        {"topology": DIRECT, "masking": True, "in_place": frozenset(IN_PLACE)},
    ):
        layouts = [
            HeapLayout(dataclasses.replace(PAIR, max_tokens=m), **options) for m in (1, 4096)
        ]
        assert len({Program(layout).config("cuda") for layout in layouts}) == 1
    with local_shims(PAIR, device) as shims:
        for cap in (8, 3, 5):
            assert_exact(trips_for(shims, dataclasses.replace(PAIR, max_tokens=cap), rng))
            monkeypatch.setattr(cache, "fetch", lambda *_: pytest.fail("loaded another program"))


def test_fewer_formats_on_request(local, device, rng, monkeypatch):
    monkeypatch.setenv("LL_EP_FORMATS", "mxfp8")
    buffers, everyones = local(PAIR, device), batches(PAIR, rng)
    with pytest.raises(ValueError, match="quant='fp8' was not compiled; add it to LL_EP_FORMATS"):
        send_all(buffers, everyones, "fp8")
    for quant in (None, "mxfp8"):
        assert_round_trip(buffers, everyones, quant)
    monkeypatch.setenv("LL_EP_FORMATS", "fp7")
    with pytest.raises(ValueError, match="LL_EP_FORMATS='fp7' is not supported"):
        local(PAIR, device)


def test_set_up_logs_and_dumps_on_request(device, tmp_path, monkeypatch, caplog):
    join(None, ALONE, device).close()
    assert caplog.text == ""
    monkeypatch.setenv("LL_EP_DUMP", str(tmp_path))
    with caplog.at_level(logging.INFO, "ll_ep"):
        join(None, ALONE, device).close()
    assert f"rank 0 of 1 has a heap of 0.6 MB on {device}" in caplog.text
    files = {path.name: path.read_text() for path in tmp_path.glob("*/*")}
    assert "constexpr int HIDDEN = 256;" in files.pop("config.h")
    assert sorted(files) == (["kernels.s"] if device == "cpu" else ["kernels.ptx", "registers.txt"])
    assert all("ll_ep_dispatch_send" in text for text in files.values())


@pytest.mark.gpu
def test_calls_have_nvtx_ranges_on_request(local, rng, monkeypatch):
    ranges, push = [], torch.cuda.nvtx.range_push
    monkeypatch.setattr(
        torch.cuda.nvtx, "range_push", lambda name: ranges.append(name) or push(name)
    )
    for switch in ("0", "1"):
        monkeypatch.setenv("LL_EP_NVTX", switch)
        assert_round_trip(local(ALONE, "cuda"), batches(ALONE, rng))
    assert ranges == [
        f"ll_ep.{k}.{step}" for k in ("dispatch", "combine") for step in ("send", "wait")
    ]


def imports_of(path):
    """The modules of the package that a file names in its imports, wherever those stand."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{module}.{alias.name}" for alias in node.names):
                yield file_of(name) or file_of(module)


def file_of(module):
    base = ROOT.joinpath(*module.split("."))
    return next(filter(Path.is_file, (base.with_suffix(".py"), base / "__init__.py")), None)


def test_imports_form_no_circle_and_the_core_knows_no_interface():
    graph = {path: set(imports_of(path)) for path in (ROOT / "ll_ep").rglob("*.py")}
    graphlib.TopologicalSorter(graph).prepare()
    core = ("_abi", "_calls", "_comm", "_jit", "_transports")
    below = [path for path in graph if path.parent.name in core]
    above = {"_buffer.py", "_cli", "_testing", "compat", "moe"}
    assert below and not [used for path in below for used in graph[path] if above & set(used.parts)]


def preprocessed(layout, folder):
    """The lines that the compiler sees, with each kernel under its own name."""
    program = Program(layout)
    (folder / "config.h").write_text(program.config("cpu"))
    command = [*cpu.compiler(), "-E", "-P", f"-I{folder}", f"-I{CSRC}", CSRC / "kernels.cpp"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for kernel, symbol in symbols_of(layout, program.formats).items():
        text = text.replace(f" {symbol}(", f" {kernel}(")
    return text.splitlines()


@pytest.mark.parametrize(
    "topology", [ALL_MAPPED, DIRECT, relayed(1)], ids=["mapped", "direct", "relay"]
)
def test_the_stand_in_for_deep_ep_has_the_same_kernels_but_for_one_switch(tmp_path, topology):
    own, stand_in = (
        preprocessed(HeapLayout(PAIR, topology, is_deep_ep=is_deep_ep), tmp_path)
        for is_deep_ep in (False, True)
    )
    changed = [line for line, other in zip(stand_in, own, strict=True) if line != other]
    assert changed == ["constexpr int REVISES_IDS = 1;"]
    assert not [path for path in CSRC.rglob("*.*") if "deep" in path.read_text().lower()]


@pytest.mark.slow
def test_interfaces_load_when_they_are_first_used():
    script = """
import sys, ll_ep
assert not {"ll_ep.moe", "ll_ep.compat.deep_ep", "transformers"} & set(sys.modules)
assert not hasattr(ll_ep.compat, "missing")
print(ll_ep.moe.MoE, ll_ep.compat.deep_ep.Buffer, ll_ep.compat.fastmoe)
print(ll_ep.compat.transformers.shard)
"""
    result = run([sys.executable, "-c", script])
    assert "function shard" in result.stdout, result.stderr


def test_a_buffer_tells_its_sizes(local):
    buffer = local(PAIR, "cpu")[0]
    assert {name: getattr(buffer, name) for name in vars(PAIR)} == vars(PAIR)
    with pytest.raises(AttributeError):
        buffer.max_tokens = 9
