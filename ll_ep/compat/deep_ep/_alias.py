"""Puts a module in DeepEP's place."""

import sys
from types import ModuleType

from . import _cpp, _events, utils
from .utils import envs, math, testing


def import_as_deep_ep(module: ModuleType) -> None:
    """From now on `import deep_ep` gives it, even if DeepEP has been imported before."""
    for name in [name for name in sys.modules if name.startswith("deep_ep.")]:
        del sys.modules[name]
    sys.modules["deep_ep"] = module
    sys.modules["deep_ep_cpp"] = sys.modules["deep_ep._C"] = _cpp
    sys.modules["deep_ep.utils.event"] = _events
    for part in (utils, envs, math, testing):
        sys.modules[part.__name__.removeprefix("ll_ep.compat.")] = part
