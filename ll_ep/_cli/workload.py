"""Shapes and tokens: model presets, seeded random data, and traces."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from .._abi.shape import DTYPES, Shape
from .._testing.tokens import Tokens

# Hidden size, experts, top-k and the experts' intermediate size.
MODELS = {
    "deepseek-v3": (7168, 256, 8, 2048),
    "deepseek-r1": (7168, 256, 8, 2048),
    "deepseek-v4-pro": (7168, 384, 6, 3072),
    "kimi-k2": (7168, 384, 8, 2048),
    "kimi-k3": (3584, 896, 16, 3072),
    "glm-5": (6144, 256, 8, 2048),
    "longcat-flash": (6144, 512, 12, 2048),
    "qwen3-30b": (2048, 128, 8, 768),
    "qwen3-235b": (4096, 128, 8, 1536),
    "qwen3.5-397b": (4096, 512, 10, 1024),
    "gpt-oss-120b": (2880, 128, 4, 2880),
    "nemotron-3-super": (1024, 512, 22, 2688),
    "llama-4-maverick": (5120, 128, 1, 8192),
    "mixtral-8x7b": (4096, 8, 2, 14336),
}
MAX_TOKENS = 128


def preset(args: Namespace) -> tuple[int, int, int, int]:
    return MODELS[args.model or next(iter(MODELS))]


@dataclass(frozen=True)
class Workload:
    shape: Shape
    trace: Tokens | None
    seed: int

    @staticmethod
    def from_args(args: Namespace, world_size: int) -> "Workload":
        trace, (hidden, experts, top_k, _) = None, preset(args)
        dtype = DTYPES[args.dtype or "bf16"]
        if args.trace:
            trace, experts = load_trace(args.trace, args.experts)
            hidden, top_k = trace.x.shape[1], trace.topk_idx.shape[1]
            for flag, given, traced in (
                ("hidden", args.hidden, hidden),
                ("top-k", args.top_k, top_k),
            ):
                if given not in (None, traced):
                    raise ValueError(
                        f"--{flag} {given} but {args.trace} has {traced}; leave it out"
                    )
            dtype = dtype if args.dtype else trace.x.dtype
            trace = trace._replace(x=trace.x.to(dtype))
        sizes = (args.experts or experts, args.hidden or hidden, args.top_k or top_k)
        shape = Shape(world_size, *sizes, args.max_tokens or MAX_TOKENS, dtype)
        return Workload(shape, trace, getattr(args, "seed", 0))

    def tokens(self, count: int, skewed: bool = False) -> Tokens:
        """The trace's, repeated as needed, or random ones that do not depend on the ranks."""
        if self.trace is None:
            return random_tokens(self.shape, count, np.random.default_rng(self.seed), skewed)
        return self.trace.take(torch.arange(count) % len(self.trace.x))

    def batches(
        self, count: int, skewed: bool, in_rounds: bool = False
    ) -> tuple[Shape, list[Tokens]]:
        """So many tokens for each rank, and a shape that holds them, unless they go in rounds."""
        tokens = self.tokens(count * self.shape.world_size, skewed)
        hands = torch.arange(len(tokens.x)).split(count)
        shape = replace(
            self.shape, max_tokens=max(self.shape.max_tokens, 0 if in_rounds else count)
        )
        return shape, [tokens.take(hand) for hand in hands]


def random_tokens(shape: Shape, count: int, rng: np.random.Generator, skewed: bool) -> Tokens:
    """Values are scaled integers, so that no machine's math library changes a bit of them."""
    if shape.top_k > shape.num_experts:
        raise ValueError(
            f"top_k={shape.top_k} distinct experts cannot be drawn from {shape.num_experts}; "
            "lower --top-k or raise --experts"
        )
    x = rng.integers(-(2**15), 2**15, (count, shape.hidden), np.int32).astype(np.float32)
    x = np.ldexp(x, rng.integers(-17, -11, (count, 1), np.int32))
    weights = rng.integers(1, 2**24, (count, shape.top_k), np.int32).astype(np.float32) / 2**24
    keys = rng.random((count, shape.num_experts))
    if skewed:  # an exponential race: the nth most popular expert has weight 1/n
        keys = -np.log1p(-keys) * (1 + rng.permutation(shape.num_experts))
    ids = np.ascontiguousarray(keys.argsort(1, kind="stable")[:, : shape.top_k])
    return Tokens(torch.from_numpy(x).to(shape.dtype), *map(torch.from_numpy, (ids, weights)))


def save_trace(path: Path, tokens: Tokens, num_experts: int) -> None:
    safetensors.torch.save_file(tokens._asdict(), path, {"num_experts": str(num_experts)})


def load_trace(path: Path, num_experts: int | None) -> tuple[Tokens, int]:
    """The tokens of a trace and its number of experts, which the argument overrides."""

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise ValueError(f"--trace {path}: {problem}")

    require(path.is_file(), "no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            missing = [name for name in Tokens._fields if name not in file.keys()]  # noqa: SIM118
            require(not missing, f"it lacks {missing}; a trace holds {list(Tokens._fields)}")
            x, ids, weights = map(file.get_tensor, Tokens._fields)
            stated = str(num_experts or (file.metadata() or {}).get("num_experts")).strip()
    except safetensors.SafetensorError as error:
        raise ValueError(f"--trace {path}: not a safetensors file ({error})") from error

    require(stated.isdecimal(), f"num_experts is {stated} in its metadata; pass --experts")
    sizes = [list(tensor.shape) for tensor in (x, ids, weights)]
    require(
        x.ndim == ids.ndim == 2 and ids.shape == weights.shape and 0 < len(x) == len(ids),
        f"its tensors have shapes {sizes}; they must be [N, H], [N, K] and [N, K], with N above 0",
    )
    require(
        x.shape[1] and ids.shape[1],
        f"its tensors have shapes {sizes}; a token needs at least one channel and one choice",
    )
    require(x.dtype in DTYPES.values(), f"x is {x.dtype}; save it as one of {list(DTYPES)}")
    require(ids.dtype in (torch.int32, torch.int64), f"topk_idx is {ids.dtype}; save it as int64")
    require(weights.is_floating_point(), f"topk_weights is {weights.dtype}; save it as float32")
    require(
        ids.max() < int(stated),
        f"token {int(ids.amax(1).argmax())} names expert {int(ids.max())}, but there are {stated}; "
        "pass a larger --experts",
    )
    return Tokens(x, ids, weights.float()), int(stated)
