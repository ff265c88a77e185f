"""Print the folder that, on PYTHONPATH, makes `import deep_ep` load ll_ep."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

FOLDER = Path(__file__).absolute().parent.parent / "compat" / "_shim"


def add_options(command: ArgumentParser) -> None:
    pass


def run(args: Namespace) -> int:
    print(FOLDER)  # as it is, since a shell reads it
    return 0
