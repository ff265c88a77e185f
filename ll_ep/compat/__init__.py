"""Other libraries' interfaces on these kernels. Each is imported when it is first used."""

from .._lazy import submodules

__getattr__ = submodules(__name__, "deep_ep", "fastmoe", "transformers")
