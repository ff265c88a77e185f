"""An engine is admitted by what it has. tools/engines gives the plug-ins the real ones."""

import importlib.metadata
import sys
import types

import pytest
from processes import ROOT, run

import ll_ep
from ll_ep._cli import doctor
from ll_ep._engines.engine import SGLANG, VLLM
from ll_ep._engines.patching import Missing, Patches, around, find, replace, require_fields

UNAVAILABLE = 3


@pytest.fixture
def layer(monkeypatch):
    class Layer:
        declared: int

        def __init__(self):
            self.assigned = 1

        def run(self, added, weights=7, *, flag=False):
            return added

        @staticmethod
        def pad(size):
            return size + 1

    monkeypatch.setitem(sys.modules, "an_engine", types.SimpleNamespace(Layer=Layer))
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "9.1")
    return Layer


def test_a_patch_gets_its_arguments_by_name_however_they_are_passed(layer):
    around("an_engine:Layer.run")(lambda original, flag, weights: (original(), weights, flag))
    around("an_engine:Layer.pad")(lambda original, size: (original(), size))
    assert layer().run(1) == (1, 7, False)
    assert layer().run(1, 2, flag=True) == (1, 2, True)
    assert layer().run(weights=3, added=4) == (4, 3, False)
    assert layer().pad(1) == layer.pad(size=1) == (2, 1)


def test_what_is_missing_is_named(layer):
    require_fields("an_engine:Layer", "declared", "assigned", "run")
    for step, name in [
        (lambda: find("an_engine:Gone"), "an_engine.Gone"),
        (lambda: find("no_engine:Layer"), r"no_engine.Layer \(No module named 'no_engine'\)"),
        (lambda: replace("an_engine:Layer.LIMIT", 1), "an_engine.Layer.LIMIT"),
        (lambda: require_fields("an_engine:Layer", "assigned", "gone"), "an_engine.Layer.gone"),
        (
            lambda: around("an_engine:Layer.run")(lambda original, ids: None),
            "the parameter ids of an_engine.Layer.run",
        ),
    ]:
        with pytest.raises(Missing, match=f"^{name}$"):
            step()
    assert layer().run(1) == 1 and not hasattr(layer, "LIMIT")


def test_a_gap_rules_out_only_what_needs_it(layer):
    patches = Patches(VLLM)
    patches.apply(lambda: find("an_engine:Layer"), feature="new")
    patches.apply(lambda: find("an_engine:A"), lambda: find("an_engine:B"), feature="old")
    patches.require_one_of(["old", "new"])
    patches.require("new")
    with pytest.raises(
        ll_ep.Error, match=r"9.1 for old, as that lacks an_engine.A, and an_engine.B"
    ):
        patches.require("old")
    with pytest.raises(ll_ep.Error, match=r"lacks an_engine.A"):
        patches.require_one_of(["old"])
    patches.apply(lambda: find("an_engine:C"))
    with pytest.raises(ll_ep.Error, match=r"9.1, as that lacks an_engine.C; install vLLM 0.35"):
        patches.require_one_of(["old", "new"])


# What the plug-in needs of SGLang for V1. V2 is absent.
FUTURE_SGLANG = {
    "kernels/ops/quantization/fp8_kernel": "sglang_per_token_group_quant_fp8 = None",
    "srt/arg_groups/model_override_base": "resolved_view = lambda server_args: server_args",
    "srt/model_executor/model_runner": "class ModelRunner: forward = lambda self, new: None",
    "srt/server_args": """
class ServerArgs:
    moe_a2a_backend = "deepep_v2"
    def check_server_args(self): pass""",
    "srt/layers/moe/token_dispatcher/deepep": """
use_deepep = False
class DeepEPPDispatchHooks: hook_dict = {}
class DeepEPDispatcher:
    _deepep_dispatch_hooks = overlap_args = None
    dispatch = combine = lambda self: None
class _DeepEPDispatcherImplNormal: __init__ = _dispatch_core = lambda self, topk_weights: None
class _DeepEPDispatcherImplLowLatency(_DeepEPDispatcherImplNormal): pass""",
}


@pytest.mark.slow
def test_an_unknown_version_is_refused_only_for_the_backend_that_it_lacks(tmp_path, monkeypatch):
    for name, text in FUTURE_SGLANG.items():
        (file := tmp_path / f"sglang/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (info := tmp_path / "sglang-9.1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sglang\nVersion: 9.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    line = doctor._engine(SGLANG)
    assert line.startswith(
        "9.1; LL_EP=1 makes it use ll_ep. Not with deepep_v2, as it lacks sglang"
    )

    script = """
import _ll_ep_plugins; _ll_ep_plugins.sglang()
from sglang.srt.server_args import ServerArgs
ServerArgs().check_server_args()"""
    assert "SGLang 9.1 for deepep_v2" in run([sys.executable, "-c", script], LL_EP="1").stderr

    (tmp_path / "sglang/srt/model_executor/model_runner.py").write_text("class ModelRunner: pass")
    with pytest.raises(ll_ep.Error, match=r"lacks sglang\.srt\.\S+\.ModelRunner\.forward; install"):
        doctor._engine(SGLANG)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm==0.35.0", "vllm==0.36.0", "sglang==1.0.1"])
def test_the_patches_work_in_the_real_sources(engine):
    """The wheels are kept in build/engines."""
    tool = [sys.executable, ROOT / "tools/engines", "--wheels", ROOT / "build/engines", engine]
    result = run(tool, timeout=280, CUDA_VISIBLE_DEVICES="")
    if result.returncode == UNAVAILABLE:
        pytest.skip(f"pip cannot get {engine}, or what it imports")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ranks in different layers: refused" in result.stdout
