"""Checkpoints, of which each rank loads its own experts."""

import json
import re

import checkpoints
import pytest
import torch
from models import FAMILIES, assert_same_logits, tiny, transformers
from processes import check_ranks
from safetensors.torch import load_file, save_file

import ll_ep
from ll_ep.compat._checkpoints.files import Files
from ll_ep.compat.transformers import load

SIZES = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.1}
# Granite and gpt-oss store all experts of a layer in one tensor.
CASES = [
    ("deepseek_v3", checkpoints.fp8_blocks),
    ("granitemoe", checkpoints.fp8_blocks),
    ("mixtral", checkpoints.fp8_tensor),
    ("qwen3_moe", checkpoints.fp8_channels),
    ("gpt_oss", checkpoints.mxfp4_blocks),
    ("granitemoe", checkpoints.mxfp4_packed),
    ("qwen3_moe", checkpoints.nvfp4),
    ("mixtral", checkpoints.nvfp4_packed),
    ("qwen3_moe", checkpoints.awq),
    ("mixtral", checkpoints.gptq),
]


def saved(folder, family, seed, format_=None, **sizes):
    """The checkpoint's folder, and that of the whole model that it stands for."""
    tiny(family, seed, **SIZES | {"num_local_experts": 5} | sizes).save_pretrained(folder / "plain")
    if not format_:
        return folder / "plain", folder / "plain"
    checkpoints.quantize(folder / "plain", folder / "quantized", folder / "twin", format_)
    return folder / "quantized", folder / "twin"


def from_pretrained(folder, dtype=torch.float32, **options):
    options |= {"dtype": dtype, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def expert_bytes(model):
    return sum(
        t.nbytes for key, t in model.state_dict().items() if re.search(r"\.experts\.\w+_proj", key)
    )


@torch.no_grad()
def loaded_and_whole(group, device, seed, cases):
    read, reads = Files.read, []
    Files.read = lambda self, key, index=None: reads.append((key, index)) or read(self, key, index)
    for (folder, twin), dtype, bits in cases:
        whole, ids = (
            from_pretrained(twin, dtype).to(device),
            torch.randint(1, 64, (2, 9), device=device),
        )
        reads.clear()
        with load(folder, group, dtype=dtype, max_tokens=8, quant=None, device=device) as shards:
            model, own = shards.model, shards.buffer.local_experts
            stored = [re.search(r"\.experts\.(\d+)\.", key) or index for key, index in reads]
            assert {int(e[1]) if isinstance(e, re.Match) else e for e in stored} == {None, *own}
            assert not [
                k for k, i in reads if i is None and re.search(r"put_linear|\.experts\.[a-z]", k)
            ]
            share = expert_bytes(whole) * len(own) / 5 * bits / (8 * dtype.itemsize)
            assert 0.99 * share <= expert_bytes(model) <= 1.3 * share, folder
            if dtype == torch.float32:
                assert_same_logits(model.float(), whole, ids)
                continue
            # In 16 bits a router may choose otherwise, so the experts are compared alone.
            x, choices = torch.randn(9, 256, dtype=dtype, device=device), ids[:, :9].T % 5
            inputs = (x, choices, torch.rand_like(x[:, :2]))
            got, right = (
                each.model.layers[1].mlp.experts(*inputs).float() for each in (model, whole)
            )
            assert (got - right).norm() < 0.005 * right.norm()
            got, right = (each.model.layers[1].self_attn.o_proj.weight for each in (model, whole))
            assert torch.equal(got, right)


def test_every_format_agrees_with_its_dequantized_whole(device, seed, tmp_path):
    cases = [(saved(tmp_path / family, family, seed), torch.float32, 32) for family in FAMILIES]
    for number, (family, format_) in enumerate(CASES):
        dtype = torch.float16 if format_ in (checkpoints.awq, checkpoints.gptq) else torch.float32
        bits = 8 if "fp8" in format_.__name__ else 4
        cases.append((saved(tmp_path / str(number), family, seed, format_), dtype, bits))
    check_ranks(2, loaded_and_whole, device, seed, cases, timeout=250)


@pytest.mark.parametrize(
    ("family", "format_"),
    [("mixtral", checkpoints.fp8_blocks), ("gpt_oss", checkpoints.mxfp4_blocks)],
)
@torch.no_grad()
def test_transformers_dequantizes_these_checkpoints_alike(seed, tmp_path, family, format_):
    folder, twin = saved(tmp_path, family, seed, format_)
    kind = transformers.Mxfp4Config if family == "gpt_oss" else transformers.FineGrainedFP8Config
    theirs = from_pretrained(folder, quantization_config=kind(dequantize=True))
    assert_same_logits(theirs.float(), from_pretrained(twin), torch.arange(1, 9)[None])


def with_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


def with_tensor(folder, ending, change):
    """None leaves the tensor out, from the index too."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    key = next(key for key in index["weight_map"] if key.endswith(ending))
    path = folder / index["weight_map"][key]
    state = {k: v.clone() for k, v in load_file(path).items()}
    if change:
        state[key] = change(state[key]).contiguous()
    else:
        del state[key], index["weight_map"][key]
    save_file(state, path)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("format_", "spoil", "message"),
    [
        ("awq", lambda f: with_settings(f, quant_method="hqq"), "quant_method='hqq'; load one of"),
        ("awq", lambda f: with_settings(f, version="gemv"), "version='gemv'"),
        ("fp8_blocks", lambda f: with_settings(f, weight_block_size=[64, 64]), r"\[64, 64\]"),
        ("gptq", lambda f: with_tensor(f, "w2.g_idx", lambda g: g.flip(0)), "down_proj.*desc_act"),
        ("awq", lambda f: cut_short(f / "model-1.safetensors"), "model-1.safetensors is damaged"),
        ("awq", lambda f: (f / "model-0.safetensors").unlink(), "model-0.safetensors is missing"),
        ("awq", lambda f: f.rename(f.with_name("elsewhere")), "is no folder"),
        ("awq", lambda f: cut_short(f / "config.json"), "config.json is damaged"),
        ("awq", lambda f: with_tensor(f, "3.w2.qzeros", None), "down_proj.*lacks 'qzeros'"),
        ("nvfp4", lambda f: with_tensor(f, "model.norm.weight", None), "lacks model.norm.weight"),
        ("nvfp4", lambda f: with_tensor(f, "o_proj.weight_scale", None), "o_proj.*no format"),
        (
            "fp8_tensor",
            lambda f: with_tensor(f, "w1.weight_scale", None),
            "gate_up_proj.*no format",
        ),
        ("fp8_tensor", lambda f: with_tensor(f, "w3.weight", lambda w: w[:64]), "config.json says"),
    ],
)
def test_an_unknown_format_or_a_damaged_file_is_named(seed, tmp_path, format_, spoil, message):
    folder, _ = saved(tmp_path, "mixtral", seed, getattr(checkpoints, format_), num_hidden_layers=1)
    spoil(folder)
    with pytest.raises((ValueError, ll_ep.Error), match=message):
        load(folder, None, dtype=torch.float16, device="cpu")


@torch.no_grad()
def test_quantized_experts_survive_a_cast_and_refuse_what_would_lose_them(seed, tmp_path):
    folder, twin = saved(tmp_path, "mixtral", seed, checkpoints.fp8_blocks)
    with load(folder, None, quant=None, device="cpu") as shards:
        model, whole, ids = shards.model, from_pretrained(twin), torch.arange(1, 9)[None]
        with pytest.raises(ll_ep.Error, match="loaded quantized"):
            model.save_pretrained(tmp_path / "again")
        model.load_state_dict(shards.whole_state_dict())
        assert_same_logits(model.double().float(), whole, ids)


def error_of_experts(model, whole):
    """A router may choose otherwise after any rounding, so they are compared alone."""
    x = torch.randn(9, 256, dtype=model.dtype, device=model.device)
    inputs = (x, torch.rand_like(x[:, :5]).topk(2).indices, torch.rand_like(x[:, :2]))
    got, right = (each.model.layers[1].mlp.experts(*inputs).float() for each in (model, whole))
    return (got - right).norm() / right.norm()


@torch.no_grad()
def by_default_and_updated(group, device, seed, cases):
    torch.manual_seed(seed)  # all ranks draw the same update
    for (folder, twin), name in cases:
        whole = from_pretrained(twin, torch.float16).to(device)
        with load(folder, group, dtype=torch.float16, max_tokens=8, device=device) as shards:
            model, size = shards.model, expert_bytes(shards.model)
            least, most = (0.02, 0.08) if "fp8" in name or "mxfp4" in name else (0, 0.005)
            assert least < error_of_experts(model, whole) < most, name
            for key, tensor in whole.state_dict().items():  # as reinforcement learning does
                tensor.normal_(std=0.1) if ".experts." in key else tensor.mul_(1.25)
            assert error_of_experts(model, whole) > 0.8
            model.load_state_dict(whole.state_dict())
            assert error_of_experts(model, whole) < (0.11 if "fp8" in name else 0.3), name
            assert expert_bytes(model) == size
            assert torch.equal(model.lm_head.weight, whole.lm_head.weight)


def test_rows_are_fp8_by_default_and_an_unquantized_state_loads(device, seed, tmp_path):
    chosen = [CASES[number] for number in (0, 3, 4, 6, 8)]
    cases = [
        (saved(tmp_path / format_.__name__, family, seed, format_), format_.__name__)
        for family, format_ in chosen
    ]
    check_ranks(2, by_default_and_updated, device, seed, cases, timeout=250)
