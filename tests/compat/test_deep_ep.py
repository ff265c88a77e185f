"""DeepEP's low-latency interface."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import ALONE, PAIR, SMALL, assert_same_bits, tokens, without
from processes import DIED, MPIRUN, TRANSPORTS, check_ranks, needs_mpi, run, run_ranks
from shims import FLAGS, HOOK, Trip, assert_exact, each, hint, join_shim, local_shims, trips_for

import ll_ep
from ll_ep import reference
from ll_ep._abi.shape import Shape
from ll_ep._abi.topology import ALL_MAPPED, DIRECT, relayed
from ll_ep._cli import main
from ll_ep._cli.shim import FOLDER
from ll_ep.compat import deep_ep
from ll_ep.compat.deep_ep.utils import math, testing

WIDE = dataclasses.replace(SMALL, num_experts=8, hidden=512, top_k=4, max_tokens=36)
NARROW = dataclasses.replace(PAIR, num_experts=6, hidden=128, top_k=3, max_tokens=4)


@pytest.fixture
def ranks():
    with contextlib.ExitStack() as made:
        yield lambda *args, **options: made.enter_context(local_shims(*args, **options))


@pytest.mark.parametrize("unmapped", [False, [1, 2]])
@pytest.mark.parametrize("quant", FLAGS)
def test_results_have_deep_eps_sizes_strides_and_handle(ranks, device, rng, quant, unmapped):
    trips = trips_for(ranks(WIDE, device, unmapped=unmapped), WIDE, rng, quant)
    # vLLM gives a value for each expert.
    scale = torch.full((2,), 1.7, device=device)
    each(trips, "dispatch", x_global_scale=scale)
    x, ids, _ = zip(*(trip.batch for trip in trips), strict=True)
    for trip in trips:
        src_info, ranges, *sizes = trip.handle
        assert sizes == [36, 512, 8] and type(trip.handle) is tuple
        parts = [*(trip.recv if quant else [trip.recv]), trip.counts, src_info, ranges]
        fp8 = (torch.float8_e4m3fn, (2, 144, 512), (73728, 512, 1))
        rows = {
            None: [(torch.bfloat16, *fp8[1:])],
            "fp8": [fp8, (torch.float32, (2, 144, 4), (576, 1, 144))],
            "fp8_ue8m0": [fp8, (torch.int32, (2, 144, 1), (144, 1, 144))],
            "nvfp4": [
                (torch.uint8, (144, 256, 2), (256, 1, 36864)),
                (torch.float8_e4m3fn, (32, 4, 2, 4, 8, 2), (16, 4, 4096, 1, 512, 8192)),
            ],
        }[quant and quant.removesuffix("_pow2")]
        assert [(part.dtype, part.shape, part.stride()) for part in parts] == [
            *rows,
            (torch.int32, (2,), (1,)),
            (torch.int32, (2, 144), (144, 1)),
            (torch.int64, (2, 4), (4, 1)),
        ]
        if quant == "nvfp4":
            tiles = parts[1].view(torch.uint8).permute(5, 2, 1, 0, 4, 3).reshape(2, 256, 32)
            parts[:2] = parts[0].permute(2, 0, 1), tiles.view(parts[1].dtype)
        for local, expert in enumerate(trip.experts):
            right = reference.dispatch(x, ids, expert)
            count, runs = len(right.x), right.src_rank.bincount(minlength=4)
            assert trip.counts[local] == count
            assert src_info[local, :count].tolist() == right.src_token.tolist()
            assert ranges[local].tolist() == ((runs.cumsum(0) - runs) << 32 | runs).tolist()
            wanted = reference.quantize(right.x, quant, scale[0].cpu()) if quant else [right.x]
            for part, bits in zip(parts, wanted, strict=False):
                assert_same_bits(part[local, :count], bits)
    if quant != "nvfp4":
        for trip in each(trips, "combine"):
            trip.verify()


def test_the_hint_is_small_and_covers_the_top_k_of_real_models():
    assert 59e6 < deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) < 72e6
    for hidden, experts, top_k, _ in ll_ep._cli.workload.MODELS.values():
        shape = Shape(8, experts, hidden, top_k, 128)
        settings = deep_ep._sizes.HeapSettings(8, hint(shape), experts // 8, device="cpu")
        needs = settings.layout(shape, DIRECT).needs
        assert all(need <= budget for need, budget in zip(needs, settings.budget, strict=True))
        assert 0 <= settings.heap(ALL_MAPPED).nbytes - hint(shape) < 2**17  # the counters


@pytest.mark.parametrize("node_ranks", [2, 8, 72])
def test_a_shape_that_fits_the_hint_fits_relays(node_ranks):
    sizes = itertools.product((1, 33, 1024), (8, 7168), (1, 11), (144, 4096))
    for max_tokens, hidden, top_k, experts in sizes:
        shape = Shape(144, experts, hidden, top_k, max_tokens)
        settings = deep_ep._sizes.HeapSettings(144, hint(shape), experts, device="cpu")
        assert settings.layout(shape, relayed(node_ranks)).fits_budget()


# For batches A and B: dispatch, combine and the hook. SGLang's order, vLLM's, and skipped hooks.
ORDERS = ["Ad Bd Ah Ac Bh Bc Ah Bh", "Ad Ah Bd Bh Ac Ah Bc Bh", "Ad Bd Bh Ac Bc Bh"]


def layers_at_their_own_pace(group, device, transport, seed):
    rng = np.random.default_rng(seed + group.rank())
    for mapped in (True, False):
        options = {"transport": transport, "allow_nvlink_for_low_latency_mode": mapped}
        buffer = join_shim(group, PAIR, device, **options)
        assert (buffer.rank, buffer.group_size, buffer.group) == (group.rank(), 2, group)
        for turn in range(24):
            shapes = [(PAIR, NARROW)[turn >> bit & 1] for bit in (0, 1)]
            a, b = (Trip(buffer, s, tokens(s, rng.integers(5), rng), "fp8") for s in shapes)
            for step in ORDERS[turn % 3].split():
                time.sleep(0.003 * (rng.random() < 0.2))
                trip = a if step[0] == "A" else b
                send = {"d": trip.dispatch, "c": trip.combine}.get(step[1])
                send(**HOOK) if send else trip.hook()
            a.verify(), b.verify()
        for options in ({}, {"async_finish": True}):
            trip = Trip(buffer, PAIR, tokens(PAIR, 8, rng)).dispatch(**options)
            trip.event.current_stream_wait()
            with trip.combine(**options).event:
                assert trip.hook is None
            trip.verify()
        buffer.destroy()


@pytest.mark.slow
@pytest.mark.parametrize(("device", "transport"), TRANSPORTS)
def test_layers_of_two_shapes_share_a_buffer_in_any_overlap(device, transport, seed):
    check_ranks(2, layers_at_their_own_pace, device, transport, seed)


def test_ranks_that_differ_in_shape(ranks, device, rng):
    buffers = ranks(PAIR, device)
    trips = [
        Trip(b, s, tokens(s, s.max_tokens, rng, unrouted=0))
        for b, s in zip(buffers, (PAIR, NARROW), strict=True)
    ]
    for trip in each(trips, "dispatch"):
        trip.buffer._comm.synchronize()
        with pytest.raises(ll_ep.ConfigMismatch, match="different shape"):
            trip.combine(**HOOK)
    assert all(trip.out.isnan().all() for trip in each(trips, "combine"))
    assert_exact(trips_for(buffers, PAIR, rng))


@pytest.mark.slow
def test_ranks_behind_relays_that_differ_in_shape(ranks, device, rng):
    """A message's manifests then lie elsewhere than its readers expect."""
    buffers = ranks(WIDE, device, ranks_per_node=2)
    assert buffers[0]._comm.route == "relay"
    for shapes in ([WIDE, WIDE, SMALL, WIDE], [SMALL, WIDE, SMALL, SMALL]):
        trips = [
            Trip(b, s, tokens(s, s.max_tokens, rng, unrouted=0))
            for b, s in zip(buffers, shapes, strict=True)
        ]
        for trip in each(trips, "dispatch"):
            trip.buffer._comm.synchronize()
            with pytest.raises(ll_ep.ConfigMismatch, match="different shape"):
                trip.combine(**HOOK)
        assert all(trip.out.isnan().all() for trip in each(trips, "combine"))
        assert_exact(trips_for(buffers, WIDE, rng))


def test_ways_to_combine(ranks, device, rng):
    trips = each(trips_for(ranks(WIDE, device), WIDE, rng, counts=[36] * 4), "dispatch")
    each(trips_for([trip.buffer for trip in trips], WIDE, rng), "dispatch")  # never combined
    for trip in trips:
        trip.handle = (*trip.handle,)
        rows = trip.buffer.get_next_low_latency_combine_buffer(trip.handle)
        assert (rows.shape, rows.stride()) == ((2, 144, 512), (144 * 520, 520, 1))
        rows.copy_(trip.outputs())
    nonsense = torch.ones_like(trips[0].recv)
    for options in ({"y": nonsense, "zero_copy": True}, {"use_logfmt": True}, {"num_sms": 8}):
        for trip in each(trips, "combine", **options):
            trip.verify()
    outs = [torch.full_like(trip.x, torch.nan) for trip in trips]
    for trip, out in zip(trips, outs, strict=True):
        trip.ids = trip.ids.masked_fill(trip.ids % 3 == 0, -1)
        trip.combine(**HOOK, out=out)
    for trip, out in zip(trips, outs, strict=True):
        trip.hook()
        assert trip.out is out
        trip.verify(trip.batch._replace(topk_idx=trip.ids.cpu()))
        trip.ids = (trip.batch.topk_idx.to(device) + 1) % 8  # not what was dispatched
    assert all(trip.out.isnan().all() for trip in each(trips, "combine"))


def test_a_send_consumes_its_input_and_a_hook_keeps_the_rest(ranks, device, rng):
    trips = trips_for(ranks(PAIR, device), PAIR, rng, counts=[8, 8])
    for trip in trips:
        trip.x, trip.ids, trip.weights = trip.x.clone(), trip.ids.clone(), trip.weights.clone()
        trip.dispatch(**HOOK).x.fill_(torch.nan)
    with ThreadPoolExecutor(1) as other:
        for trip in trips:
            other.submit(trip.hook).result()
        for trip in trips:
            trip.combine(y := trip.outputs(), **HOOK)
            y.fill_(torch.nan)
            trip.ids = trip.weights = trip.handle = trip.counts = None
        litter = [
            torch.full((size,), 7, device=device) for size in (8, 16, 1000) for _ in range(20)
        ]
        for trip in trips:
            other.submit(trip.hook).result()
            trip.hook()  # does nothing more
            trip.verify()
    del litter


def counted(group, device, seed):
    rng, buffer = np.random.default_rng(seed), join_shim(group, PAIR, device)
    totals = torch.full((2,), 100, dtype=torch.int32, device=device)
    costs, counts = torch.zeros((2, 2), dtype=torch.int64, device=device), 100
    assert_exact(trips_for([buffer], PAIR, rng))
    for _ in range(2):
        (trip,) = trips_for([buffer], PAIR, rng)
        time.sleep(0.5 * buffer.rank)
        trip.dispatch(
            cumulative_local_expert_recv_stats=totals, dispatch_wait_recv_cost_stats=costs[0]
        )
        counts += trip.counts.cpu()
        time.sleep(0.5 * buffer.rank)
        trip.combine(combine_wait_recv_cost_stats=costs[1]).verify()
    assert totals.tolist() == counts.tolist()
    assert buffer.rank or (costs[:, 1] > costs[:, 0]).all()


def test_statistics_accumulate(device, seed):
    check_ranks(2, counted, device, seed)


def masks_of(buffer):
    status = torch.full((buffer.group_size,), 9, dtype=torch.int32, device=buffer._comm.device)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


def recovering(group, device, seed):
    rng, live = np.random.default_rng(seed), dist.new_group([0, 1, 2])
    buffer = join_shim(group, SMALL, device, enable_shrink=True, num_qps_per_rank=3)
    assert masks_of(buffer) == [0] * 4  # before any shape is known

    def exact_without(lost):
        (trip,) = each(each(trips_for([buffer], SMALL, rng), "dispatch"), "combine")
        trip.verify(without(trip.batch, SMALL, lost))

    exact_without([])
    dist.barrier(group)
    if buffer.rank != 3:
        buffer._comm.status.limit_waits(3)
        exact_without([3])
        assert masks_of(buffer) == [0, 0, 0, 1]
        buffer.low_latency_update_mask_buffer(3, False)  # it has missed calls, so it stays out
        exact_without([3])
        assert masks_of(buffer) == [0, 0, 0, 1]
        for trip in trips_for([buffer], SMALL, rng)[: buffer.rank]:  # a step that was cut short
            trip.dispatch(**HOOK)
        buffer._comm.synchronize()
        dist.barrier(live)
        with torch.inference_mode():
            buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        assert masks_of(buffer) == [0] * 4
        buffer.low_latency_update_mask_buffer(3, True)
        buffer._comm.synchronize()
        dist.barrier(live)
        for _ in range(3):
            exact_without([3])
        buffer.clean_low_latency_buffer(8, 384, 10)  # must not wait for rank 3
        buffer.low_latency_clean_mask_buffer()
    buffer.clean_low_latency_buffer(8, 384, 10)
    exact_without([])


@pytest.mark.slow
def test_vllms_recovery_and_the_return_of_a_stalled_rank(device, seed):
    check_ranks(4, recovering, device, seed)


def cleaning_without(group, device, seed, dead, hosts_the_store):
    if hosts_the_store:
        rank, connect = (
            group.rank(),
            functools.partial(dist.TCPStore, "127.0.0.1", wait_for_workers=False),
        )
        store = connect(0, is_master=True) if rank == dead else None
        ports = [store and store.port]
        dist.broadcast_object_list(ports, dead)
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=store or connect(*ports), rank=rank, world_size=4)
    rng = np.random.default_rng(seed)
    buffer = join_shim(dist.group.WORLD, SMALL, device, enable_shrink=True, num_qps_per_rank=3)
    buffer.clean_low_latency_buffer(8, 384, 10)
    assert_exact(trips_for([buffer], SMALL, rng))
    buffer._comm.synchronize()
    dist.barrier()
    if buffer.rank == dead:
        time.sleep(0.5)
        os._exit(0)
    buffer._comm.status.timeout = 3
    buffer._comm.status.limit_waits(3)
    buffer.clean_low_latency_buffer(8, 384, 10)
    assert masks_of(buffer) == [rank == dead for rank in range(4)]
    (trip,) = each(each(trips_for([buffer], SMALL, rng), "dispatch"), "combine")
    trip.verify(without(trip.batch, SMALL, [dead]))


@pytest.mark.slow
@pytest.mark.parametrize(("dead", "hosts_the_store"), [(2, False), (0, True)])
def test_cleaning_masks_a_rank_that_has_died(device, seed, dead, hosts_the_store):
    outcomes = run_ranks(4, cleaning_without, device, seed, dead, hosts_the_store)
    assert [outcome == DIED for outcome in outcomes] == [rank == dead for rank in range(4)]


def test_cleaning_restores_a_buffer_that_was_written_over(device, rng):
    buffer = join_shim(None, ALONE, device)
    raw = buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True)
    assert len(raw) == buffer.num_rdma_bytes == hint(ALONE)
    buffer.get_local_buffer_tensor(torch.int32, torch.Size([2, 3]), 8, True).fill_(-1)
    assert raw[:40].tolist() == [0] * 8 + [255] * 24 + [0] * 8
    raw.random_()
    buffer.clean_low_latency_buffer(8, 256, 4)
    assert_exact(trips_for([buffer], ALONE, rng))
    gone = weakref.ref(buffer), weakref.ref(buffer._comm)
    del buffer
    gc.collect()
    assert gone[0]() is gone[1]() is None


def test_what_is_not_offered_names_the_flag_to_change(rng):
    buffer = join_shim(None, ALONE, "cpu")
    trip = Trip(buffer, ALONE, tokens(ALONE, 8, rng)).dispatch()
    with pytest.raises(NotImplementedError, match="use_rdma_buffer=True"):
        buffer.get_local_buffer_tensor(torch.uint8)
    with pytest.raises(NotImplementedError, match="--enable-single-batch-overlap"):
        trip.combine(overlap=True)
    assert not hasattr(buffer, "low_latency_dispatch_fp4")


def test_bad_arguments_leave_the_buffer_usable(rng):
    buffer, other = (join_shim(None, ALONE, "cpu") for _ in range(2))
    trip = Trip(buffer, ALONE, tokens(ALONE, 8, rng)).dispatch()
    x, ids, y, weights, handle = trip.x, trip.ids, trip.recv, trip.weights, trip.handle
    dispatch, combine = buffer.low_latency_dispatch, buffer.low_latency_combine
    nvfp4 = FLAGS["nvfp4"] | {"x_global_scale": torch.tensor([1.0, 2.0])}
    tight = deep_ep._sizes.HeapSettings(2, hint(PAIR), 1, device="cpu")
    for call, message in [
        (
            lambda: dispatch(x, ids, 4096, 4),
            r"num_rdma_bytes=\d+ is too small.*; make the buffer with at least",
        ),
        (lambda: dispatch(x.repeat(2, 1), ids, 8, 4), "num_max_dispatch_tokens_per_rank=8"),
        (lambda: dispatch(x, ids.int(), 8, 4), "topk_idx has dtype"),
        (lambda: dispatch((x, x), ids, 8, 4), "x is tuple"),
        (lambda: dispatch(x, ids, 8, 4, use_ue8m0=True), "round_scale=True"),
        (lambda: dispatch(x, ids, 8, 4, use_nvfp4=True), "use_fp8=False"),
        (lambda: dispatch(x, ids, 8, 4, **nvfp4), "2 different values"),
        (lambda: dispatch(x, ids, 8, 4, torch.zeros(3).int()), "recv_stats has shape"),
        (lambda: dispatch(x, ids, 8, 4, async_finish=True, **HOOK), "pass one of them"),
        (lambda: combine(y, ids, weights, (handle[0].clone(), *handle[1:])), "no dispatch"),
        (lambda: other.low_latency_combine(y, ids, weights, handle), "another buffer"),
        (lambda: combine(y[:1], ids, weights, handle), "x has shape"),
        (lambda: combine(y, ids, weights, handle, zero_copy=True), "nothing to send"),
        (lambda: buffer.low_latency_clean_mask_buffer(), "enable_shrink=True"),
        (lambda: buffer.get_local_buffer_tensor(torch.int8, [2**40], 0, True), "beyond"),
        (lambda: deep_ep.Buffer(None, low_latency_mode=True), "num_rdma_bytes=0"),
        (lambda: tight.layout(dataclasses.replace(PAIR, max_tokens=18), DIRECT), "qps_per_rank=1"),
    ]:
        with pytest.raises((ValueError, TypeError, ll_ep.Error), match=message):
            call()
    trip.combine().verify()
    buffer.destroy()
    with pytest.raises(ll_ep.Error, match="closed"):
        trip.dispatch()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, HOOK, {"async_finish": True}], ids=str)
def test_a_graph_may_hold_the_first_call_of_a_shape(rng, options):
    buffer = join_shim(None, ALONE, "cuda")
    trip, graph = Trip(buffer, ALONE, tokens(ALONE, 8, rng), "fp8"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in (trip.dispatch, trip.combine):
            step(**options)
            trip.hook() if trip.hook else trip.event.current_stream_wait()
    for _ in range(3):
        batch = tokens(ALONE, 8, rng)
        for static, tensor in zip((trip.x, trip.ids, trip.weights), batch, strict=True):
            static.copy_(tensor)
        graph.replay()
        trip.verify(batch)
        assert_exact(trips_for([buffer], ALONE, rng))


@pytest.mark.gpu
def test_async_finish_follows_the_filling_of_its_results(rng, monkeypatch):
    """PyTorch fills new tensors in its deterministic mode, as these tests do. Here that is slow."""
    allocate = torch.Tensor.new_empty

    def slowly(*args, **kwargs):
        torch.cuda._sleep(20_000_000)
        return allocate(*args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "new_empty", slowly)
    buffer = join_shim(None, ALONE, "cuda")
    for _ in range(3):
        trip = Trip(buffer, ALONE, tokens(ALONE, 8, rng), "fp8")
        for step in (trip.dispatch, trip.combine):
            step(async_finish=True).event.current_stream_wait()
        trip.verify()


@pytest.mark.gpu
def test_a_hook_runs_on_the_stream_of_its_send(rng):
    buffer, side = join_shim(None, ALONE, "cuda"), torch.cuda.Stream()
    trip = Trip(buffer, ALONE, tokens(ALONE, 8, rng)).dispatch()
    y = trip.outputs()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        trip.combine(y, **HOOK)
    trip.hook()
    torch.cuda.current_stream().synchronize()
    assert not side.query()
    side.synchronize()
    trip.verify()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"enable_shrink": True}])
def test_a_profile_has_one_line_for_each_kind_of_call_as_deep_eps_scripts_demand(rng, options):
    trip = Trip(join_shim(None, ALONE, "cuda", **options), ALONE, tokens(ALONE, 8, rng)).dispatch()
    y = trip.outputs()
    trip.combine(y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trip.dispatch(**HOOK).hook()
        trip.combine(y, **HOOK).hook()
        trip.dispatch().combine(y)
        torch.cuda.synchronize()
    table = profile.key_averages().table(max_name_column_width=100).splitlines()
    for kind in ("dispatch", "combine"):
        (line,) = (line for line in table if kind in line)
        # Two kernels with a hook. Without one a call is one kernel, unless it may mask.
        assert f"::{kind}" in line and int(line.split()[-1]) == (4 if options else 3)


@pytest.mark.gpu
def test_the_timers_of_deep_eps_benchmark(rng):
    trip = Trip(join_shim(None, ALONE, "cuda"), ALONE, tokens(ALONE, 8, rng)).dispatch()
    y, calls = trip.outputs(), []

    def with_hooks():
        calls.append(trip.dispatch(**HOOK).hook())
        trip.combine(y, **HOOK).hook()

    mean, least, most = testing.bench(with_hooks, 2, 3)
    assert len(calls) == 5 and 0 < least <= mean <= most
    halves = testing.bench_kineto(with_hooks, ("dispatch", "combine"), 3, num_kernels_per_period=2)
    assert np.shape(halves) == (2, 2) and np.min(halves) > 0
    with pytest.raises(ValueError, match="0 kernels have 'notify'"):
        testing.bench_kineto(with_hooks, "notify", 1)


@pytest.mark.parametrize("quant", ["fp8", "fp8_ue8m0"])
def test_the_checks_of_deep_eps_benchmark(rng, quant):
    trip = Trip(join_shim(None, ALONE, "cpu"), ALONE, tokens(ALONE, 8, rng), quant).dispatch()
    expert = int(trip.counts.argmax())
    count, (data, scales) = int(trip.counts[expert]), trip.recv
    rows = math.per_token_cast_back(data[expert], scales[expert].contiguous())[:count]
    sent = trip.x[(trip.ids == expert).any(1)]
    assert_same_bits(
        rows, reference.dequantize(*reference.quantize(sent, quant), sent.dtype, quant)
    )
    assert math.calc_diff(rows, rows) == 0 < math.calc_diff(rows, sent) < 1e-3
    assert math.calc_diff(torch.tensor([0.0]), torch.tensor([1.0])) == pytest.approx(0.2)
    assert math.hash_tensor(rows) == math.hash_tensor(rows.flip(0)) != math.hash_tensor(sent)


@pytest.mark.slow
def test_the_shim_is_found_only_on_its_path():
    script = "import ll_ep.compat.deep_ep; import deep_ep"
    assert "No module named 'deep_ep'" in run([sys.executable, "-c", script]).stderr
    script = f"""
import sys; sys.path.insert(0, {str(FOLDER)!r})
from deep_ep.utils.envs import init_dist
from deep_ep.utils import EventOverlap
import deep_ep.utils.testing
from ll_ep.compat import deep_ep as ours
print(deep_ep.__version__, deep_ep.utils.testing.bench.__name__, EventOverlap is ours.EventOverlap)
"""
    expected_line = f"2.1.0+ll.ep.{ll_ep.__version__} bench True\n"
    assert run([sys.executable, "-c", script]).stdout == expected_line


@pytest.mark.slow
@needs_mpi
def test_the_shim_works_under_mpi(capsys):
    assert main(["shim"]) == 0
    script = f"""
import sys; sys.path.insert(0, {capsys.readouterr().out.strip()!r})
import deep_ep, numpy, test_deep_ep as t
from mpi4py import MPI
assert deep_ep.Buffer is t.deep_ep.Buffer
buffer = t.join_shim(None, t.PAIR, "cpu", comm=MPI.COMM_WORLD)
t.assert_exact(t.trips_for([buffer], t.PAIR, numpy.random.default_rng()))
sys.stdout.write(f"exact on {{buffer.group_size}}")
"""
    result = run([*MPIRUN, "-n", 2, sys.executable, "-c", script])
    assert result.stdout.count("exact on 2") == 2, result.stderr


@pytest.mark.parametrize(
    ("released_hint", "sizes"),
    [
        (70_824_448, (128, 7168, 8, 256)),
        (447_616, (8, 256, 2, 4)),
        (8_918_272, (1, 2048, 256, 256)),
    ],
)
def test_a_size_that_an_earlier_release_hinted_at_still_fits(released_hint, sizes):
    max_tokens, hidden, world_size, experts = sizes
    settings = deep_ep._sizes.HeapSettings(world_size, released_hint, experts, device="cpu")
    layout = settings.layout(Shape(world_size, experts, hidden, 11, max_tokens), ALL_MAPPED)
    assert all(need <= budget for need, budget in zip(layout.needs, settings.budget, strict=True))


def test_many_token_caps_are_not_all_kept(device, rng):
    shape = dataclasses.replace(ALONE, max_tokens=200)
    shim, batch = join_shim(None, shape, device), tokens(ALONE, 8, rng)
    first = Trip(shim, ALONE, batch).dispatch()
    for cap in range(9, 200):
        Trip(shim, dataclasses.replace(shape, max_tokens=cap), batch).dispatch()
    gc.collect()
    assert len(shim._by_key) < 70
    first.combine().verify()
