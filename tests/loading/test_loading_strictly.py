"""Every tensor and setting of a checkpoint is used, known to be harmless, or refused."""

import functools
import json
import shutil

import checkpoints
import pytest
import torch
from published import loaded, saved
from safetensors.torch import load_file, save_file
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import ll_ep
from ll_ep.compat._checkpoints.files import Files

LAYER = "model.layers.0"
EXPERTS, ATTENTION = f"{LAYER}.block_sparse_moe.experts", f"{LAYER}.self_attn.o_proj"
LAST = f"{EXPERTS}.2.w2"
ONE, ZERO = torch.ones(1), torch.zeros(1)


class Checkpoint:
    """A copy that a test may change before it loads it."""

    def __init__(self, original, folder):
        self.folder = folder
        self.config = json.loads((original / "config.json").read_text())
        self.settings = self.config.get("quantization_config", {})
        self.tensors = {}
        for path in original.glob("*.safetensors"):
            self.tensors |= load_file(path)

    def beside(self, name, content):
        (self.folder / name).write_text(json.dumps(content))

    def change(self, ending, change):
        """A result of None removes the tensor."""
        changed = {k: change(v) if k.endswith(ending) else v for k, v in self.tensors.items()}
        self.tensors = {key: tensor for key, tensor in changed.items() if tensor is not None}

    def write(self, name="model.safetensors"):
        self.beside("config.json", self.config)
        save_file({k: v.contiguous().clone() for k, v in self.tensors.items()}, self.folder / name)
        return self.folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")

    @functools.cache
    def make(format_, family="mixtral"):
        folder = root / f"{format_}-{family}"
        return saved(folder, family, 0, format_ and getattr(checkpoints, format_)).folder

    yield make
    shutil.rmtree(root)


@pytest.fixture
def copy(original, tmp_path):
    return lambda *which: Checkpoint(original(*which), tmp_path)


def state_of(folder):
    with loaded(folder) as shards:
        return {key: tensor.float() for key, tensor in shards.model.state_dict().items()}


def assert_loads_as(checkpoint, right):
    torch.testing.assert_close(state_of(checkpoint.write()), right, rtol=0, atol=0)


def assert_refused_early(folder, monkeypatch, message):
    read = Files.read

    def not_of_the_model(files, key, index=None):
        assert key == "model.norm.weight", "the long read has begun"  # one test stores it twice
        return read(files, key, index)

    monkeypatch.setattr(Files, "read", not_of_the_model)
    with pytest.raises((ValueError, ll_ep.Error), match=message):
        state_of(folder)


@pytest.mark.parametrize(
    ("format_", "key", "tensor"),
    [
        ("fp8_channels", f"{LAST}.weight_zero_point", ONE.to(checkpoints.E4M3)),
        ("fp8_channels", f"{ATTENTION}.weight_zero_point", ONE),
        ("fp8_channels", f"{LAST}.weight_scale_2", ONE),
        ("fp8_blocks", f"{LAST}.weight_scale", ONE),
        ("fp8_blocks", f"{LAYER}.self_attn.q_proj.weight_scale_inv", torch.ones(2, 2)),
        ("mxfp4_packed", f"{LAST}.weight_global_scale", ONE),
        ("nvfp4_packed", f"{LAST}.weight_scale_2", ONE),
        ("nvfp4_packed", f"{LAST}.weight_g_idx", torch.arange(128).flip(0) // 16),
        ("nvfp4", f"{LAST}.pre_quant_scale", torch.ones(128)),
        ("awq", f"{LAST}.weight", torch.ones(256, 128)),
        ("packed", f"{LAST}.weight_g_idx", torch.arange(128).flip(0) // 32),
        ("packed", f"{LAST}.scale", ONE),
        ("gptq", f"{LAST}.bias", torch.ones(256)),
        (None, f"{LAST}.scale", ONE),
        (None, f"{EXPERTS}.2.down_proj.weight", torch.ones(256, 128)),
        (None, f"{ATTENTION}.weight_zero_point", ONE),
        (None, f"{ATTENTION}.bias", torch.ones(256)),
        (None, f"{ATTENTION}.lora_A.weight", torch.ones(4, 256)),
        (None, f"{EXPERTS}.4.w2.weight", torch.ones(256, 128)),
        (None, f"{LAYER}.mlp.experts.down_proj", torch.ones(4, 256, 128)),
        (None, "model.layers.1.input_layernorm.weight", torch.ones(256)),
        (None, "norm.weight", torch.zeros(256)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_is_not_used_is_refused(copy, monkeypatch, format_, key, tensor):
    (checkpoint := copy(format_)).tensors[key] = tensor
    assert_refused_early(checkpoint.write(), monkeypatch, key.rpartition(".")[2])


def weights(**settings):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": settings}}}


@pytest.mark.parametrize(
    ("format_", "file", "settings", "message"),
    [
        ("fp8_blocks", None, {"rotation": "hadamard"}, "rotation='hadamard', which ll_ep does not"),
        ("fp8_blocks", None, {"scale_fmt": "log"}, "scale_fmt='log'; load one with 'float' or"),
        ("fp8_channels", None, weights(symmetric=False), "group_0.weights.symmetric=False"),
        ("fp8_channels", None, weights(interleaved=False), "weights.interleaved=False"),
        ("fp8_channels", None, {"sparsity_config": {"format": "sparse-bitmask"}}, "bitmask"),
        ("nvfp4_packed", None, weights(actorder="group"), "actorder='group'"),
        ("nvfp4", "hf_quant_config.json", {"quantization": {"pre_quant_scale": True}}, "pre_quant"),
        ("awq", None, {"format": "gemv"}, "format='gemv'"),
        ("awq", "quant_config.json", {"version": "GEMV"}, "quant_config.json.*version='GEMV'"),
        ("awq", None, {"quant_method": "hqq"}, "quant_method='hqq'; load one of"),
        ("awq", None, {"version": "gemv"}, "version='gemv'"),
        ("awq", None, {"group_size": 64}, r"fit no blocks of \[1, 64\]"),
        ("awq", None, {"dynamic": {"w2": {"group_size": 35}}}, r"\[1, 32\] or \[1, 35\] alike"),
        ("fp8_blocks", None, {"weight_block_size": [64, 64]}, r"fit no blocks .*\[64, 64\]"),
        ("fp8_blocks", None, {"weight_block_size": [0, 64]}, r"weight_block_size=\[0, 64\]"),
        ("mxfp8", None, {}, "it is MXFP8, but the GEMMs read .*dequantize=True"),
        ("nvfp4", None, {"quantized_layers": {"w2": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ("packed", None, weights(type="int", num_bits=3), "num_bits=3"),
        ("packed", None, weights(type="int", num_bits=8), "give 4 bits to a weight"),
        ("packed", None, weights(type="int", symmetric=False, group_size=32), "weight_zero_point"),
        ("gptq", None, {"bits": 8}, "give 4 bits to a weight"),
        ("gptq8", None, {"group_size": 104}, "groups of 104, but .* multiple of 16"),
        ("gptq", None, {"quant_method": "auto-round", "data_type": "mx_int"}, "mx_int"),
        ("gptq", None, {"is_marlin_format": True}, "is_marlin_format=True"),
        ("gptq", None, {"dynamic": {"+:.*w2": {"format": "gptq_v2"}}}, "w2.format='gptq_v2'"),
        ("gptq", None, {"format": "gptq_v2", "checkpoint_format": "gptq"}, "v2'.* but checkpoint"),
        ("gptq", "quantize_config.json", {"adapter": {"name": "lora"}}, "adapter="),
        (None, "adapter_config.json", {"r": 8}, "adapter_config.json describes an adapter"),
    ],
)
def test_a_setting_that_is_not_used_is_refused(copy, monkeypatch, format_, file, settings, message):
    checkpoint = copy(format_)
    checkpoint.beside(file, settings) if file else checkpoint.settings.update(settings)
    assert_refused_early(checkpoint.write(), monkeypatch, message)


@pytest.mark.parametrize(
    ("which", "ending", "change", "message"),
    [
        (["gptq"], f"{LAST}.g_idx", lambda t: t.flip(0), "2.w2.g_idx.*without desc_act"),
        (["gptq"], "g_idx", lambda t: None, "lacks 'g_idx'"),
        ([None], "o_proj.weight", lambda t: t.to(torch.int8), "o_proj.*no format"),
        ([None, "gpt_oss"], "down_proj", lambda t: t.repeat(2, 1, 1), "holds 8 experts"),
        (["fp8_tensor"], f"{LAST}.weight_scale", lambda t: t.int(), "down_proj.*no format"),
        (["fp8_tensor"], "w1.weight_scale", lambda t: None, "gate_up_proj.*no format"),
        (["fp8_tensor"], "w3.weight", lambda t: t[:64], "config.json says"),
        (["nvfp4"], "o_proj.weight_scale", lambda t: None, "o_proj.*no format"),
        (["awq"], "3.w2.qzeros", lambda t: None, "down_proj.*lacks 'qzeros'"),
    ],
)
def test_a_tensor_that_is_misread_is_refused(copy, monkeypatch, which, ending, change, message):
    (checkpoint := copy(*which)).change(ending, change)
    checkpoint.settings["desc_act"] = True if "gptq" in which else None
    assert_refused_early(checkpoint.write(), monkeypatch, message)


@pytest.mark.parametrize(
    ("format_", "key", "tensor", "message"),
    [
        ("gptq", f"{LAST}.g_idx", torch.arange(128).flip(0) // 32, "down_proj.*desc_act"),
        ("gptq", f"{LAST}.g_idx", torch.arange(128) // 40, "g_idx does not have groups of 32"),
        # In words, a zero is stored as 8.
        ("packed", f"{LAST}.weight_zero_point", torch.zeros(32, 4).int(), "symmetric=True"),
        ("nvfp4", "model.norm.weight", None, "lacks model.norm.weight"),
    ],
    ids=["reordered", "other groups", "asymmetric", "missing"],
)
def test_what_shows_only_in_the_read_is_refused_then(copy, format_, key, tensor, message):
    (checkpoint := copy(format_)).tensors[key] = tensor
    checkpoint.change(key, lambda same: same)
    with pytest.raises((ValueError, ll_ep.Error), match=message):
        state_of(checkpoint.write())


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: cut_short(f / "model-1.safetensors"), "model-1.safetensors is damaged"),
        (lambda f: (f / "model-0.safetensors").unlink(), "model-0.safetensors is missing"),
        (lambda f: f.rename(f.with_name("elsewhere")), "is no folder"),
        (lambda f: cut_short(f / "config.json"), "config.json is damaged"),
    ],
)
def test_a_damaged_file_is_named(original, tmp_path, monkeypatch, spoil, message):
    spoil(folder := shutil.copytree(original("awq"), tmp_path / "copy"))
    assert_refused_early(folder, monkeypatch, message)


def test_experts_of_two_formats_load_only_dequantized(copy):
    checkpoint, other = copy("fp8_tensor"), copy("fp8_blocks")
    checkpoint.change(f"{LAST}.weight_scale", lambda t: None)
    checkpoint.tensors |= {key: t for key, t in other.tensors.items() if key.startswith(LAST)}
    with pytest.raises(ValueError, match="FP8 by channel and FP8 in blocks of 128 x 128, but"):
        state_of(checkpoint.write())
    with loaded(checkpoint.folder, dequantize=True) as shards:
        got = shards.model.model.layers[0].mlp.experts.down_proj[2]
    scales = other.tensors[f"{LAST}.weight_scale_inv"].repeat_interleave(128, 0)
    assert torch.equal(got, (other.tensors[f"{LAST}.weight"].float() * scales).half())


def test_a_setting_that_transformers_gains_is_taken_only_at_its_default(copy, monkeypatch):
    class Later:
        def __init__(self, group_size=128, zeros_offset=0): ...

    monkeypatch.setitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "gptq", Later)
    (checkpoint := copy("gptq")).settings["zeros_offset"] = 0
    state_of(checkpoint.write())
    checkpoint.settings["zeros_offset"] = 1
    assert_refused_early(checkpoint.write(), monkeypatch, "zeros_offset=1; load one with 0")


def test_two_files_that_disagree_about_a_tensor_are_refused(copy, monkeypatch):
    (checkpoint := copy(None)).write("first.safetensors")
    files = dict.fromkeys(checkpoint.tensors, "first.safetensors")
    files["lm_head.weight"] = "second.safetensors"
    checkpoint.beside("model.safetensors.index.json", {"weight_map": files})
    checkpoint.tensors = {"model.norm.weight": torch.zeros(256)}
    folder = checkpoint.write("second.safetensors")
    assert_refused_early(folder, monkeypatch, "model.norm.weight differs from that in first")


def test_an_old_index_does_not_hide_newer_weights(original, tmp_path):
    shutil.copytree(original("fp8_blocks"), tmp_path, dirs_exist_ok=True)
    checkpoint = Checkpoint(original("fp8_blocks"), tmp_path)
    checkpoint.change("model.norm.weight", lambda t: t * 2)
    assert (state_of(checkpoint.write())["model.norm.weight"] == 2).all()


def plus_one(words):
    return sum(((words.long() >> shift) + 1 & 15) << shift for shift in range(0, 32, 4)).int()


@pytest.mark.parametrize(
    ("file", "name"),
    [(None, "format"), (None, "checkpoint_format"), ("quantize_config.json", "checkpoint_format")],
)
def test_gptqs_second_format_wherever_it_is_named(copy, original, file, name):
    (checkpoint := copy("gptq")).change("qzeros", plus_one)
    settings = {name: "gptq_v2", "sym": False}
    checkpoint.beside(file, settings) if file else checkpoint.settings.update(settings)
    assert_loads_as(checkpoint, state_of(original("gptq")))


def test_auto_round_names_gptqs_two_formats_by_their_packing(copy, original):
    checkpoint, right = copy("gptq"), state_of(original("gptq"))
    checkpoint.settings |= {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
    assert_loads_as(checkpoint, right)
    checkpoint.change("qzeros", plus_one)
    checkpoint.settings["packing_format"] = "auto_round"
    assert_loads_as(checkpoint, right)


def test_a_symmetric_zero_is_eight_however_it_is_stored(copy):
    (checkpoint := copy("gptq")).change("qzeros", lambda t: torch.full_like(t, 0x77777777))
    checkpoint.settings["sym"] = False
    right = state_of(checkpoint.write())
    checkpoint.settings |= {"sym": True, "format": "gptq_v2"}
    assert_loads_as(checkpoint, right)
    checkpoint.change("qzeros", plus_one)
    for symmetric in (True, None):
        checkpoint.settings |= {"sym": symmetric, "format": "gptq"}
        assert_loads_as(checkpoint, right)
    checkpoint.change("qzeros", plus_one)
    checkpoint.settings["sym"] = True
    with pytest.raises(ValueError, match=r"its qzeros are \[9\], but with sym=True each zero is 8"):
        state_of(checkpoint.write())


ROUNDING = {"num_bits": 8, "type": "float", "dynamic": False}
PUBLISHED = {
    "fp8_blocks": {"fmt": "e4m3", "scale_fmt": "ue8m0", "modules_to_not_convert": ["lm_head"]},
    "fp8_channels": weights(**ROUNDING, symmetric=True, strategy="channel", observer="minmax")
    | {"quantization_status": "compressed", "sparsity_config": {}, "version": "0.13.0"},
    "nvfp4": weights(num_bits=4, type="float", group_size=16)
    | {"kv_cache_scheme": ROUNDING, "producer": {"name": "modelopt"}, "ignore": ["lm_head"]},
    "awq": {"zero_point": True, "version": "GEMM", "backend": "autoawq", "do_fuse": False},
    "gptq": {"desc_act": True, "static_groups": True, "damp_percent": 0.01, "sym": False}
    | {"meta": {"quantizer": ["gptqmodel:4"]}, "dynamic": {"-:.*gate": {}}, "pack_dtype": "int32"},
}


@pytest.mark.parametrize("format_", PUBLISHED)
def test_what_is_harmless_changes_nothing(copy, original, format_):
    checkpoint = copy(format_)
    checkpoint.settings |= PUBLISHED[format_]
    checkpoint.config["num_nextn_predict_layers"] = 1
    checkpoint.tensors |= {
        f"{LAST}.input_global_scale": ONE,
        f"{LAST}.input_scale": ONE,
        f"{LAST}.weight_zero_point": ZERO,
        f"{LAST}.bias": torch.zeros(256),
        f"{LAYER}.self_attn.k_proj.k_scale": ONE,
        f"{LAYER}.self_attn.rotary_emb.inv_freq": ONE,
        "model.layers.1.block_sparse_moe.experts.0.w1.weight": ONE,
        "mtp.fc.weight": ONE,
    }
    assert_loads_as(checkpoint, state_of(original(format_)))
