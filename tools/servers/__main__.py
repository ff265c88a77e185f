"""Starts whole vLLM and SGLang servers with LL_EP=1, and judges their tokens."""

import argparse
import sys
from pathlib import Path

import bundle
import lanes
import serving


def main() -> int:
    parser = argparse.ArgumentParser("python tools/servers", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="question the servers, and keep their answers and logs")
    run.add_argument("results", type=Path, help="a folder")
    run.add_argument(
        "lanes", nargs="+", metavar="lane", choices=[*lanes.ENGINES, *lanes.LANES],
        help="an engine, for all its lanes, or some of: " + ", ".join(lanes.LANES),
    )  # fmt: skip
    run.add_argument("--seconds", type=float, default=1800, help="for everything (%(default)s)")
    run.add_argument("--parallel", type=int, default=1, help="lanes at a time (%(default)s)")
    run.add_argument("--bundle", type=Path, help="of `pack`, in place of an installed engine")
    judge = commands.add_parser("judge", help="score the answers against transformers, on a CPU")
    judge.add_argument("results", type=Path, nargs="+")
    pack = commands.add_parser("pack", help="make a small engine for an H100 without a network")
    pack.add_argument("engine", choices=list(lanes.ENGINES))
    pack.add_argument("bundle", type=Path, help="a folder")
    pack.add_argument("--wheels", type=Path, default=Path("build/engines"), help="for downloads")
    args = parser.parse_args()

    if args.command == "pack":
        bundle.pack(args.engine, args.bundle, args.wheels)
        return 0
    if args.command == "run":
        chosen = lanes.named(args.lanes)
        return serving.run(chosen, args.results, args.seconds, args.parallel, args.bundle)
    import judging  # it takes seconds to import

    return judging.judge(args.results)


if __name__ == "__main__":
    sys.exit(main())
