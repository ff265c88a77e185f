"""The plug-ins, as far as they go without an engine. test_admission.py has the real ones."""

import importlib
import importlib.metadata
import logging
import os
import re
import sys
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ALONE, PAIR, SMALL, assert_same_bits, batches, launched_by, tokens
from processes import ROOT, check_ranks, run
from shims import HOOK, Trip, each, hint, trips_for

import ll_ep
from ll_ep import reference
from ll_ep._abi.shape import Shape
from ll_ep._abi.topology import relayed
from ll_ep._calls import operators
from ll_ep._cli.workload import MODELS
from ll_ep._engines import deep_ep
from ll_ep._engines.calls import AT_ONCE, ROUTER_WEIGHTS, TAG, telling
from ll_ep._engines.engine import ENGINES, SGLANG, VLLM
from ll_ep._testing.checks import distinct
from ll_ep.compat.deep_ep._sizes import HeapSettings

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}


def load_plugin(package, folder, version, **variables):
    """As the engine does, in a process where it seems to be installed."""
    (info := folder / f"{package}-{version}.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    script = f"""
import pkgutil, sys
sys.path.append({str(folder)!r})
try:
    pkgutil.resolve_name({points[GROUPS[package]]["ll_ep"]!r})()
except Exception:
    if {package == "vllm"}: raise
print(sorted({{"torch", "ll_ep", "deep_ep"}} & set(sys.modules)))
"""
    return run([sys.executable, "-c", script], **variables)


@pytest.mark.parametrize("package", ENGINES)
def test_a_plugin_does_nothing_unless_asked_and_fails_on_an_engine_without_its_parts(
    package, tmp_path
):
    for value in ("", "0"):
        assert load_plugin(package, tmp_path, "9.1.0", LL_EP=value).stdout == "[]\n"
    result = load_plugin(package, tmp_path, "9.1.0", LL_EP="1")
    assert result.returncode == 1
    assert re.search(
        rf"cannot patch \w+ 9.1.0, as that lacks {package}\..*ll-ep shim", result.stderr
    )


def test_a_list_of_plugins_without_ll_ep_is_noticed(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "0.35.1")
    monkeypatch.setenv("VLLM_PLUGINS", "other,ll_ep")
    VLLM.require_loadable()
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    with pytest.raises(ll_ep.Error, match="VLLM_PLUGINS=other keeps the plug-in out"):
        VLLM.require_loadable()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LL_EP": "yes"}, "LL_EP=yes is not supported; set one of 0, 1"),
        ({"LL_EP_TRANSPORT": "nccl"}, "LL_EP_TRANSPORT=nccl .* ipc, nvshmem"),
        ({"LL_EP_TIMEOUT": "30s"}, "LL_EP_TIMEOUT=30s .* seconds"),
        ({"LL_EP_TIMEOUT": "nan"}, "LL_EP_TIMEOUT=nan .* seconds"),
        ({"LL_EP_ROUTE": "Relay"}, "LL_EP_ROUTE=Relay .* direct, relay"),
        ({"LL_EP_REDUCE": "tree"}, "LL_EP_REDUCE=tree .* exact, local, node"),
    ],
)
def test_bad_variables_are_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        deep_ep.serve(VLLM)


@pytest.fixture
def in_vllm(monkeypatch):
    monkeypatch.setattr(deep_ep._EngineHeap, "engine", VLLM, raising=False)


def join(group, shape, device, **options):
    return deep_ep.Buffer(group, 0, hint(shape), True, device=device, **options)


def summed(trip, reduce):
    how = {"quant": trip.quant, "reduce": reduce, "num_experts": trip.shape.num_experts}
    return reference.round_trip(*trip.batch, distinct, **how)


def served(group, device, seed, reduce):
    log, rng = [], np.random.default_rng(seed)
    logger = logging.getLogger("vllm.ll_ep")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: log.append(record.getMessage()))
    deep_ep.serve(VLLM)
    assert importlib.import_module("deep_ep").Buffer is deep_ep.Buffer
    if reduce == "node":  # stands in for two hosts
        ll_ep._comm.settings.CommSettings.allows_mapping = lambda self, a, b: a // 2 == b // 2
    buffer = join(group, SMALL, device)
    where = "nodes 2, route relay" if reduce == "node" else "nodes 1, route direct"
    line = rf"ll_ep {ll_ep.__version__} serves DeepEP V1 on 4 ranks: transport \w+, {where}, heap"
    line += rf" \d+ MB, {reduce} sums$"
    assert [bool(re.match(line, entry)) for entry in log] == [True] * (buffer.rank == 0)
    assert buffer._comm.status.timeout == 77

    for at_once, quant, least in [(True, "fp8", 0), (False, None, 0), (True, "fp8", 1)]:
        (trip,) = trips_for([buffer], SMALL, rng, quant, [8, least, 3, 5])
        with telling(ROUTER_WEIGHTS, trip.weights), telling(AT_ONCE, at_once):
            trip.dispatch(**HOOK)
            assert bool(buffer._comm.order.outstanding[0]) != at_once
            trip.hook()
            trip.combine(**HOOK).hook()
        assert_same_bits(trip.out, summed(trip, reduce))
    buffer.destroy()


@pytest.mark.parametrize("reduce", ["exact", "local", "node"])
def test_the_variables_reach_the_low_latency_mode(device, seed, reduce):
    asked = reduce.removeprefix("node")  # which two hosts get by default
    check_ranks(4, served, device, seed, reduce, LL_EP_REDUCE=asked, LL_EP_TIMEOUT="77")


@pytest.fixture
def pair(device):
    """Makes an engine's buffers for two ranks in this process."""
    made = []

    def make(**options):
        made.extend(deep_ep.Buffer._local(2, hint(PAIR), device=device, **options))
        return made[-2:]

    yield make
    for buffer in made:
        buffer.destroy()


def dispatch_all(trips, weights_of=lambda trip: trip.weights):
    for trip in trips:
        with telling(ROUTER_WEIGHTS, weights_of(trip)):
            trip.dispatch(**HOOK)
    for trip in trips:
        trip.hook()
    return trips


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
@pytest.mark.parametrize(
    ("unmapped", "invariant", "asked", "reduce"),
    [
        (False, "", "", "exact"),
        (False, "", "node", "node"),
        (True, "", "", "node"),
        (True, "0", "", "node"),
        (True, "1", "", "exact"),
        (True, "1", "local", "local"),
        (True, "", "exact", "exact"),
    ],
)
def test_sums_are_by_node_between_nodes_unless_the_batch_must_not_matter(
    pair, rng, monkeypatch, engine, unmapped, invariant, asked, reduce
):
    monkeypatch.setattr(deep_ep._EngineHeap, "engine", engine, raising=False)
    monkeypatch.setenv(engine.invariance, invariant)
    monkeypatch.setenv("LL_EP_REDUCE", asked)
    trips = trips_for(pair(unmapped=unmapped), PAIR, rng, counts=[8, 8])
    for trip in each(dispatch_all(trips), "combine"):
        assert_same_bits(trip.out, summed(trip, reduce))
        assert not torch.equal(summed(trip, "exact"), summed(trip, "node"))


@pytest.mark.parametrize("counts", [[8, 5], [0, 8]])
@pytest.mark.parametrize(
    ("weights_of", "send"),
    [
        (lambda trip: trip.weights, "combine_send_sums"),
        (lambda trip: trip.weights[:], "combine_send_sums"),
        (lambda trip: 2 * trip.weights, "combine_send"),
        (lambda trip: trip.weights.bfloat16(), "combine_send"),
        (lambda trip: None, "combine_send"),
    ],
    ids=["same", "view", "others", "narrow", "none"],
)
def test_outputs_are_summed_early_only_with_the_combines_own_weights(
    in_vllm, pair, rng, monkeypatch, counts, weights_of, send
):
    monkeypatch.setenv("LL_EP_REDUCE", "node")
    buffers = pair()
    trips = dispatch_all(trips_for(buffers, PAIR, rng, counts=counts), weights_of)
    launched = launched_by(SimpleNamespace(_exchange=exchange_of(trips[0])), monkeypatch)
    for trip in each(trips, "combine"):
        assert_same_bits(trip.out, summed(trip, "node"))
    assert launched[0] == send
    deep_ep.raise_reported()


def exchange_of(trip):
    return trip.handle[0]._ll_ep_translation.exchange


def test_within_a_node_weights_may_change_in_place_before_the_combine(in_vllm, pair, rng):
    trips = dispatch_all(trips_for(pair(), PAIR, rng, counts=[8, 8]))
    for trip in trips:
        trip.batch = trip.batch._replace(topk_weights=trip.weights.mul_(3).cpu())
    for trip in each(trips, "combine"):
        trip.verify()


@pytest.mark.parametrize(("changed", "value"), [("ids", -1), ("ids", 0), ("weights", 0.25)])
def test_a_choice_that_changes_once_it_is_summed_is_an_error(in_vllm, pair, rng, changed, value):
    trips = trips_for(pair(unmapped=True), PAIR, rng, counts=[8, 8])
    trips[0].ids[3], trips[0].weights[3, 1] = torch.tensor([2, 3]), 0
    getattr(dispatch_all(trips)[0], changed)[3, 1] = value
    spoilt, other = each(trips, "combine")
    right = summed(spoilt, "node").index_fill(0, torch.tensor(3), torch.nan)
    assert_same_bits(spoilt.out, right)
    assert_same_bits(other.out, summed(other, "node"))
    spoilt.buffer._comm.synchronize()
    assert_advice(deep_ep.raise_reported, "rank 0 changed topk_idx or .* set LL_EP_REDUCE=exact")


def test_early_sums_own_their_choices_and_ignore_unused_weights(in_vllm, pair, rng):
    trips = trips_for(pair(unmapped=True), PAIR, rng, counts=[8, 8])
    trips[0].ids[3, 1] = -1
    trips[0].batch.topk_idx[3, 1] = -1
    right = [summed(trip, "node") for trip in trips]
    dispatch_all(trips)[0].weights[3, 1] = 7
    for trip in trips:
        trip.combine(**HOOK)
        trip.ids.zero_(), trip.weights.zero_()
    for trip, out in zip(trips, right, strict=True):
        trip.hook()
        assert_same_bits(trip.out, out)
    trips[0].buffer._comm.synchronize()
    deep_ep.raise_reported()


@pytest.mark.parametrize("max_tokens", [8, 128])
def test_the_heap_has_room_for_the_manifests_of_relays(max_tokens):
    for hidden, experts, top_k, _ in MODELS.values():
        shape = Shape(32, experts, hidden, top_k, max_tokens)
        assert HeapSettings(32, hint(shape), experts).layout(shape, relayed(8)).fits_budget()


def assert_advice(call, advice):
    with pytest.raises((ll_ep.Error, ValueError), match=advice) as caught:
        call()
    assert not re.search(r"\w\(\)|Buffer|buffer|max_tokens|\w='|\w=\"", str(caught.value))


def test_errors_name_the_engines_flags(in_vllm, rng, monkeypatch):
    buffer = join(None, ALONE, "cpu")
    trip, many = (Trip(buffer, ALONE, tokens(ALONE, count, rng)) for count in (8, 9))
    size_hint = deep_ep.Buffer.get_low_latency_rdma_size_hint
    assert_advice(many.dispatch, "9 tokens but --max-num-batched-tokens is 8; lower")
    assert_advice(lambda: size_hint(8192, 256, 2, 4), "--max-num-batched-tokens=8192 is out of")
    assert_advice(lambda: buffer.low_latency_dispatch(trip.x, trip.ids, 4096, 4), "deepep_v2")
    assert_advice(lambda: deep_ep.Buffer(None, 0, 2**47, True), "lower --gpu-memory-utilization")
    monkeypatch.setattr(deep_ep._EngineHeap, "engine", SGLANG)
    assert_advice(many.dispatch, "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK is 8; raise")
    for variable, options, advice in [
        (("LL_EP_TRANSPORT", "ipc"), {}, "LL_EP_TRANSPORT=ipc does not exist on cpu"),
        (("LL_EP_ROUTE", "relay"), {"enable_shrink": True}, "--enable-fault-tolerance"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(*variable)
            assert_advice(lambda options=options: join(None, ALONE, "cpu", **options), advice)


def failing(group, seed):
    def reconnect(**changes):
        for name in ("transport", "route", "reduce"):
            os.environ[f"LL_EP_{name.upper()}"] = changes.get(name, "")
        return join(group, PAIR, "cpu")

    deep_ep.serve(VLLM)
    rng, rank = np.random.default_rng(seed), group.rank()
    assert_advice(lambda: reconnect(transport="local"), "LL_EP_TRANSPORT=local cannot connect")
    assert_advice(lambda: reconnect(transport=["auto", "shm"][rank]), "the same LL_EP_TRANSPORT")
    assert_advice(lambda: reconnect(route=["direct", "relay"][rank]), "LL_EP_ROUTE")
    buffer = reconnect(reduce=["exact", "local"][rank])
    trip = Trip(buffer, PAIR, batches(PAIR, rng)[rank])
    with telling(ROUTER_WEIGHTS, trip.weights):
        trip.dispatch().combine()
    assert_advice(deep_ep.raise_reported, "set the same LL_EP_REDUCE on every rank")
    if rank == 0:
        buffer._comm.status.limit_waits(0.2)
        trip.dispatch()
        assert_advice(deep_ep.raise_reported, r"rank 1 in dispatch .* LL_EP_TIMEOUT from 100")
    torch.distributed.barrier()


def test_errors_between_ranks_name_the_variables(seed):
    check_ranks(2, failing, seed)


def in_different_layers(group, seed):
    deep_ep.serve(VLLM)
    rng, rank = np.random.default_rng(seed), group.rank()
    trip = Trip(join(group, PAIR, "cpu"), PAIR, batches(PAIR, rng)[rank])
    with telling(TAG, 7):
        trip.dispatch().combine().verify()
    with telling(TAG, 8 + rank):  # through the launches that the first call has prepared
        trip.dispatch()
    assert_advice(deep_ep.raise_reported, "in different layers")


def test_the_tag_of_an_engines_layer_reaches_the_dispatch(seed):
    check_ranks(2, in_different_layers, seed)


@pytest.mark.gpu
def test_nothing_lasting_lands_in_an_engines_memory_pool():
    operators._order_on.cache_clear()  # as for the first buffer of a process
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        own = torch.empty(512, dtype=torch.uint8, device="cuda")
        sizes = {"num_experts": 4, "hidden": 256, "top_k": 2, "max_tokens": 8}
        with ll_ep.Buffer(None, **sizes, expert_map=torch.arange(4)[:, None]):
            assert sum(segment["allocated_size"] for segment in pool.snapshot()) == len(own)
