import gc
import os
import secrets
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import poison_allocators

import ll_ep
from ll_ep._jit import Runtime

torch.set_num_threads(1)  # tests run side by side
# The tests compile a hundred shapes, and optimising them would take longer than running them all.
UNOPTIMISED = str(Path(__file__).parent / "support/unoptimised-c++")
os.environ.setdefault("CXX", UNOPTIMISED)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a timeout or another's compiler."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu") or item.get_closest_marker("network"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    gc.freeze()  # spares each collection all the objects that the imports have made


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def seed():
    """Fresh for each test. A failure shows it, and LL_EP_TEST_SEED repeats it."""
    value = int(os.environ.get("LL_EP_TEST_SEED") or secrets.randbits(32))
    print(f"LL_EP_TEST_SEED={value}")
    return value


@pytest.fixture
def rng(seed):
    return np.random.default_rng(seed)


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    poison_allocators(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def polling(monkeypatch):
    """The CPU gains nothing by it, but stands in for the GPUs here."""
    monkeypatch.setattr(Runtime, "polls", True)


@pytest.fixture(autouse=True)
def compiler(request, monkeypatch):
    if request.node.get_closest_marker("optimised") and os.environ["CXX"] == UNOPTIMISED:
        monkeypatch.setenv("CXX", "c++")


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """The ll-ep command would take every core, also for the tests that come after it."""
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)


@pytest.fixture
def local():
    """Makes in-process buffers for a shape, and closes them after the test."""
    made = []

    def make(shape, device, **options):
        options.setdefault("timeout", 20)
        buffers = ll_ep.Buffer.local(**vars(shape), device=device, **options)
        made.extend(buffers)
        return buffers

    yield make
    for buffer in made:
        buffer.close()
    torch.cuda.empty_cache()  # other tests share the GPU
