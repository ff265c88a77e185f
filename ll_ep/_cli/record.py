"""Save what a transformers model gives one layer's experts, as a trace for verify and bench."""

import inspect
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

from .._abi.shape import DTYPES
from .._devices import check_device
from .._errors import Error
from . import options
from .output import progress_bar, say
from .workload import Tokens, save_trace


class _Reached(Exception):
    """Ends a forward pass at the recorded layer, and carries its tokens."""


def add_options(command: ArgumentParser) -> None:
    command.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    command.add_argument("--text", type=Path, required=True, metavar="FILE", help="in UTF-8")
    command.add_argument("--out", type=Path, required=True, metavar="FILE")
    command.add_argument(
        "--layer",
        type=options.natural,
        metavar="N",
        help="among those with experts, from 0 (default: the middle one)",
    )
    command.add_argument(
        "--tokens", type=options.positive, default=1024, metavar="N", help="at most (default: 1024)"
    )
    command.add_argument("--dtype", choices=DTYPES, default="bf16")
    options.add_device(command)


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--text {path} is unreadable ({error}); pass a UTF-8 file") from error
    if not text.strip():
        raise ValueError(f"--text {path} is empty; pass some text for the model to read")
    return text


def _stop(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    x, ids, weights = inspect.signature(module.forward).bind(*args, **kwargs).args[:3]
    raise _Reached(Tokens(x, ids.long(), weights.float()).to(torch.device("cpu")))


@torch.no_grad()
def _record(model: Any, module: torch.nn.Module, ids: torch.Tensor) -> Tokens:
    window = getattr(module.config, "max_position_embeddings", None) or ids.shape[1]
    parts = []
    with module.register_forward_pre_hook(_stop, with_kwargs=True), progress_bar(True) as bar:
        for part in bar.track(ids.split(window, 1), description="reading"):
            try:
                model(input_ids=part.to(model.device), use_cache=False)
            except _Reached as reached:
                parts.append(reached.args[0])
    if not parts:
        raise ValueError("text does not reach the experts of that --layer; pass another")
    return Tokens(*map(torch.cat, zip(*parts, strict=True)))


def run(args: Namespace) -> int:
    text, device = _read_text(args.text), check_device(args.device)
    if not args.out.parent.is_dir() or args.out.is_dir():
        raise ValueError(f"--out {args.out} cannot be written; name a file in a folder that exists")
    if args.out.exists() and args.out.samefile(args.text):
        raise ValueError(f"--out {args.out} is the text itself; name another file")
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise Error(f"{error}; pip install '.[transformers]' in a checkout") from error
    from ..compat._models import experts_in

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.dtype])
    modules = experts_in(model)
    layer = len(modules) // 2 if args.layer is None else args.layer
    if layer >= len(modules):
        raise ValueError(f"--layer {layer} does not exist; pass at most {len(modules) - 1}")
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    tokens = _record(model.to(device), modules[layer], ids[:, : args.tokens])
    save_trace(args.out, tokens, modules[layer].num_experts)
    say(f"{args.out}: {len(tokens.x)} tokens of layer {layer}")
    return 0
