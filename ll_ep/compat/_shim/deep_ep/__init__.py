"""ll_ep under DeepEP's name. `ll-ep shim` prints the folder to put on PYTHONPATH."""

import logging

from ll_ep.compat import deep_ep
from ll_ep.compat.deep_ep._alias import import_as_deep_ep
from ll_ep.compat.deep_ep._heap import SharedHeap

# The line of each buffer tells a user that ll_ep runs. An unknowing program would not show it.
SharedHeap._log.setLevel(logging.INFO)
SharedHeap._log.addHandler(logging.StreamHandler())
SharedHeap._log.propagate = False

import_as_deep_ep(deep_ep)
