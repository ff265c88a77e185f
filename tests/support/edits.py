"""Copies of the kernels' source with something changed, such as a planted fault."""

import shutil
from pathlib import Path

from ll_ep._jit.base import CSRC


def replace_once(file, old, new):
    text = file.read_text()
    assert text.count(old) == 1
    file.write_text(text.replace(old, new))


def edited_csrc(folder, name, old, new):
    csrc = shutil.copytree(CSRC, Path(folder, "csrc"))
    replace_once(csrc / name, old, new)
    return csrc
