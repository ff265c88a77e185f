"""DeepEP's compiled module. Importing `deep_ep` puts the shim's in this one's place."""

import importlib

importlib.import_module("deep_ep")
