"""The ll-ep script. It lies outside the package, since importing that waits seconds for PyTorch."""

import sys


def main() -> int:
    if sys.argv[1:2] in (["bench"], ["qualify"]):
        sys.stderr.write("ll-ep: loading PyTorch\n")
    from ll_ep import _cli

    return _cli.main()
