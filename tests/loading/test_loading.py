"""Checkpoints, of which each rank loads its own experts."""

import json
import re
from pathlib import Path

import checkpoints as formats
import pytest
import torch
from helpers import PAIR
from models import assert_same_logits, transformers
from packaging.version import Version
from processes import check_ranks
from published import E, loaded, saved

import ll_ep
from ll_ep.compat._checkpoints.files import Files
from ll_ep.compat._models import experts_in

WRITTEN = Path(__file__).with_name("written")
INTEGERS = (formats.awq, formats.gptq, formats.gptq8, formats.packed)
# A family, the bits of a weight in its experts, and how it is stored.
CASES = [
    ("gpt_oss", 32, {}),
    ("qwen3_5_moe", 32, {}),
    ("deepseek_v3", 8, {"format_": formats.fp8_blocks}),
    ("granitemoe", 8, {"format_": formats.fp8_blocks}),
    ("qwen3_vl_moe", 8, {"format_": formats.fp8_blocks}),
    ("mixtral", 8, {"format_": formats.fp8_tensor}),
    ("mistral3", 8, {"format_": formats.fp8_static}),
    ("qwen3_moe", 8, {"format_": formats.fp8_channels}),
    ("gpt_oss", 4, {"format_": formats.mxfp4_blocks, "of_others": None}),
    ("granitemoe", 4, {"format_": formats.mxfp4_packed}),
    ("deepseek_v4", 4, {"format_": formats.mxfp4_signed, "of_others": formats.fp8_powers}),
    ("minimax_m3_vl", 4, {"format_": formats.nvfp4, "of_others": formats.mxfp8}),
    ("gemma4", 4, {"format_": formats.nvfp4_packed, "one_by_one": True}),
    ("qwen3_moe", 4, {"format_": formats.awq}),
    ("mixtral", 4, {"format_": formats.gptq}),
    ("mixtral", 8, {"format_": formats.gptq8}),
    ("kimi_k25", 4, {"format_": formats.packed}),
]
if Version(transformers.__version__) >= Version("5.25"):  # which gave it ExpertsInterface
    CASES.append(("step3p7", 8, {"format_": formats.fp8_blocks}))


def whole_of(checkpoint, dtype=torch.float32):
    return checkpoint.kind.from_pretrained(
        checkpoint.twin, dtype=dtype, experts_implementation="eager"
    )


def expert_bytes(model):
    state = model.state_dict()
    return sum(t.nbytes for key, t in state.items() if re.search(r"\.experts\.\w+_proj", key))


def error_of_experts(model, whole):
    """A router may choose otherwise after any rounding, so they are compared alone."""
    x = torch.randn(9, PAIR.hidden, dtype=model.dtype, device=model.device)
    inputs = (x, torch.rand_like(x[:, :E]).topk(2).indices, torch.rand_like(x[:, :2]))
    got, right = (experts_in(each)[-1](*inputs).float() for each in (model, whole))
    return (got - right).norm() / right.norm()


def assert_same_but_for_experts(model, whole):
    right = whole.state_dict()
    for key, tensor in model.state_dict().items():
        assert ".experts." in key or torch.equal(tensor, right[key]), key


@torch.no_grad()
def loaded_and_whole(group, device, cases):
    read, reads = Files.read, []
    Files.read = lambda self, key, index=None: reads.append((key, index)) or read(self, key, index)
    for checkpoint, dtype, bits in cases:
        whole = whole_of(checkpoint, dtype).to(device)
        reads.clear()
        with loaded(checkpoint.folder, group, dtype=dtype, quant=None, device=device) as shards:
            model, own = shards.model, shards.buffer.local_experts
            stored = [re.search(r"\.experts\.(\d+)\.", key) or index for key, index in reads]
            assert {int(e[1]) if isinstance(e, re.Match) else e for e in stored} == {None, *own}
            of_all = re.compile(r"put_linear|\.experts\.[a-z]|\.moe\.\w+_proj")
            assert not [key for key, index in reads if index is None and of_all.search(key)]
            share = expert_bytes(whole) * len(own) / E * bits / (8 * dtype.itemsize)
            assert 0.99 * share <= expert_bytes(model) <= 1.3 * share, checkpoint.folder
            if dtype == torch.float32:
                ids = torch.randint(11, 64, (2, 9), device=device)
                assert_same_logits(model.float(), whole, ids)
            else:
                assert error_of_experts(model, whole) < 0.005
                assert_same_but_for_experts(model, whole)


@torch.no_grad()
def by_default_and_updated(group, device, seed, cases):
    torch.manual_seed(seed)  # all ranks draw the same update
    for checkpoint, name in cases:
        whole = whole_of(checkpoint, torch.float16).to(device)
        with loaded(checkpoint.folder, group, device=device) as shards:
            model, size = shards.model, expert_bytes(shards.model)
            least, most = (0.02, 0.08) if "fp8" in name or "mxfp4" in name else (0, 0.005)
            assert least < error_of_experts(model, whole) < most, name
            for key, tensor in whole.state_dict().items():  # as reinforcement learning does
                tensor.normal_(std=0.1) if ".experts." in key else tensor.mul_(1.25)
            assert error_of_experts(model, whole) > 0.8
            model.load_state_dict(whole.state_dict())
            assert error_of_experts(model, whole) < (0.11 if "8" in name else 0.3), name
            assert expert_bytes(model) == size
            assert torch.equal(model.lm_head.weight, whole.lm_head.weight)


def on_each_rank(group, device, seed, cases, updated):
    loaded_and_whole(group, device, cases)
    by_default_and_updated(group, device, seed, updated)


@pytest.mark.slow
@pytest.mark.first
@pytest.mark.timeout(650)  # on a GPU, Triton compiles the GEMMs of each format
def test_every_family_and_format_agrees_with_its_whole_and_takes_updates(device, seed, tmp_path):
    cases, updated = [], {}
    for number, (family, bits, how) in enumerate(CASES):
        checkpoint = saved(tmp_path / f"{number}-{family}", family, seed, **how)
        format_ = how.get("format_")
        cases.append((checkpoint, torch.float16 if format_ in INTEGERS else torch.float32, bits))
        if format_ in (formats.fp8_blocks, formats.fp8_channels, formats.mxfp4_blocks):
            updated.setdefault(format_.__name__, checkpoint)
        elif format_ in (formats.nvfp4_packed, formats.awq, formats.gptq8):
            updated[format_.__name__] = checkpoint
    updated = [(checkpoint, name) for name, checkpoint in updated.items()]
    check_ranks(PAIR.world_size, on_each_rank, device, seed, cases, updated, timeout=600)


@pytest.mark.parametrize("folder", sorted(WRITTEN.iterdir()), ids=lambda folder: folder.name)
@torch.no_grad()
def test_what_real_quantizers_wrote_gives_their_logits(device, folder):
    """tools/tiny_checkpoints.py has written them."""
    expected = json.loads((folder / "expected.json").read_text())
    with loaded(folder, quant=None, device=device) as shards:
        got = shards.model(torch.tensor(expected["ids"], device=device)).logits.float().cpu()
        weights = E * 3 * PAIR.hidden * 32
        assert expert_bytes(shards.model) < 1.3 * weights
    right = torch.tensor(expected["logits"])
    assert (got - right).norm() < 0.01 * right.norm()


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("mixtral", {"format_": formats.fp8_blocks}),
        ("mixtral", {"format_": formats.mxfp8}),
        ("gpt_oss", {"format_": formats.mxfp4_blocks, "of_others": None}),
        ("deepseek_v4", {"format_": formats.mxfp4_signed, "of_others": formats.fp8_powers}),
    ],
    ids=["fp8", "mxfp8", "gpt_oss", "deepseek_v4"],
)
def test_transformers_dequantizes_these_checkpoints_alike(seed, tmp_path, family, how):
    folder, _, kind = saved(tmp_path, family, seed, **how)
    settings = (
        transformers.Mxfp4Config if family == "gpt_oss" else transformers.FineGrainedFP8Config
    )
    options = {"quantization_config": settings(dequantize=True), "dtype": torch.float16}
    right = kind.from_pretrained(folder, **options).state_dict()
    with loaded(folder, dequantize=True) as shards:
        got = shards.whole_state_dict()
    torch.testing.assert_close(got, right, check_dtype=False)


@torch.no_grad()
def test_quantized_experts_survive_a_cast_and_refuse_what_would_lose_them(seed, tmp_path):
    checkpoint = saved(tmp_path, "mixtral", seed, formats.fp8_blocks)
    with loaded(checkpoint.folder, quant=None) as shards:
        with pytest.raises(ll_ep.Error, match="loaded quantized"):
            shards.model.save_pretrained(tmp_path / "again")
        shards.model.load_state_dict(shards.whole_state_dict())
        model = shards.model.double().half()
        assert error_of_experts(model, whole_of(checkpoint, torch.float16)) < 0.005
