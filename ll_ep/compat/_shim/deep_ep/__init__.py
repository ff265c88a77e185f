"""ll_ep under DeepEP's name. `ll-ep shim` prints the folder to put on PYTHONPATH."""

from ll_ep.compat import deep_ep
from ll_ep.compat.deep_ep._alias import import_as_deep_ep

import_as_deep_ep(deep_ep)
