"""The flags that several commands share."""

import argparse
import functools
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from .._abi.constants import LAYOUTS
from .._abi.formats import FORMATS
from .._abi.shape import DTYPES
from .._buffer import Buffer
from .._calls.options import BATCH_LAYOUTS, REDUCTIONS
from .._comm.settings import ROUTES
from .._testing.checks import Dispatch, Recipe
from .._transports import TRANSPORTS
from .._version import __version__
from .output import as_text
from .workload import MODELS

QUANTS = ["none", *filter(None, FORMATS)]
_TRANSPORTS = dict.fromkeys(name for names in TRANSPORTS.values() for name in names)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(as_text(message))  # argparse repeats unknown arguments as they are


def parser(commands: Mapping[str, ModuleType]) -> argparse.ArgumentParser:
    root = _Parser(prog="ll-ep", description="Low-latency expert-parallel dispatch and combine.")
    root.add_argument("--version", action="version", version=f"ll-ep {__version__}")
    subparsers = root.add_subparsers(dest="command", required=True)
    for name, module in commands.items():
        summary = module.__doc__
        # An abbreviation would stop working once a later flag shares its prefix.
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_options(command)
    return root


def natural(text: str, least: int = 0) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def positive(text: str) -> int:
    return natural(text, least=1)


def _unmapped(text: str) -> bool | list[int]:
    return True if text == "all" else [natural(rank) for rank in text.split(",")]


def add_shape(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("shape (flags override the model)")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--model",
        type=str.lower,
        choices=MODELS,
        metavar="NAME",
        help=f"one of {', '.join(MODELS)} (default: the first)",
    )
    source.add_argument(
        "--trace", type=Path, metavar="FILE", help="tokens and routing from a safetensors file"
    )
    group.add_argument("--experts", type=positive, metavar="E")
    group.add_argument("--hidden", type=positive, metavar="H")
    group.add_argument("--top-k", type=positive, metavar="K")
    group.add_argument("--max-tokens", type=positive, metavar="M", help="per rank (default: 128)")
    group.add_argument("--dtype", choices=DTYPES, help="default: the trace's, or bf16")


def add_device(command: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    command.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")


def add_transport(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--transport", choices=["auto", *_TRANSPORTS], default="auto")


def add_nodes(command: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    command.add_argument(
        "--ranks-per-node",
        type=positive,
        metavar="N",
        help="treat runs of N ranks as nodes that only puts join (default: find the nodes)",
    )
    command.add_argument(
        "--route",
        choices=ROUTES,
        default="auto",
        help="between nodes (default: relays where they can serve)",
    )


def add_job(command: argparse.ArgumentParser, default_ranks: str) -> None:
    group = command.add_argument_group("ranks")
    group.add_argument(
        "--ranks",
        type=positive,
        metavar="N",
        help=f"start N ranks (default: those of torchrun or mpirun, else {default_ranks})",
    )
    add_device(group)
    add_transport(group)
    group.add_argument(
        "--unmapped",
        type=_unmapped,
        default=False,
        metavar="RANKS",
        help="ranks that use puts even if they could be mapped: all, or a list such as 0,2",
    )
    add_nodes(group)
    group.add_argument("--timeout", type=float, default=60.0, metavar="SECONDS")
    group.add_argument("--seed", type=natural, default=0)
    group.add_argument("--max-sms", type=positive, metavar="N", help="for each rank's kernels")
    group.add_argument("--max-send-sms", type=positive, metavar="N", help="for its sends alone")


def add_recipe(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("options of the calls")
    group.add_argument("--prequantized", action="store_true", help="dispatch (data, scales) pairs")
    group.add_argument(
        "--batch",
        action="store_true",
        help="send all of a rank's tokens with one dispatch_any, in rounds of --max-tokens",
    )
    group.add_argument(
        "--layout", choices=[*LAYOUTS, "dense"], help="default: expert, or packed with --batch"
    )
    group.add_argument("--alignment", type=positive, default=1, help="of a packed layout")
    group.add_argument("--reduce", choices=REDUCTIONS, default="exact")
    group.add_argument("--combine-quant", choices=["none", "fp8", "block12"], default="none")
    group.add_argument(
        "--combine-input", action="store_true", help="keep the layout's tensors in the heap"
    )


def settle_layout(args: argparse.Namespace) -> None:
    layouts = BATCH_LAYOUTS if args.batch else LAYOUTS
    args.layout = args.layout or layouts[0]
    if args.layout not in layouts:
        raise ValueError(f"--layout {args.layout} goes only with{'out' * args.batch} --batch")
    if args.batch and args.combine_input:
        raise ValueError("--batch has nothing in place; leave out --combine-input")


def dispatch(args: argparse.Namespace, bound: int | None = None) -> Dispatch:
    return functools.partial(Buffer.dispatch_any, bound=bound) if args.batch else Buffer.dispatch


def recipe(args: argparse.Namespace, quant: str) -> Recipe:
    return Recipe(
        quant=None if quant == "none" else quant,
        prequantized=args.prequantized,
        layout=args.layout,
        alignment=args.alignment,
        reduce=args.reduce,
        combine_quant=None if args.combine_quant == "none" else args.combine_quant,
        combine_input=args.combine_input,
    )
