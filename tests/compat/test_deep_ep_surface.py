"""The shim without a plug-in: its variables, its imports, torch.compile, and what it lacks."""

import logging
import re
import sys
import time

import pytest
import torch
from helpers import ALONE, PAIR, tokens
from processes import ROOT, check_ranks, run
from shims import Trip, hint

import ll_ep
from ll_ep._cli.shim import FOLDER
from ll_ep.compat import deep_ep
from ll_ep.compat.deep_ep.utils import envs, math


def low_latency(group=None, shape=ALONE, **options):
    return deep_ep.Buffer(group, 0, hint(shape), True, device="cpu", **options)


def elastic(group=None, **options):
    return deep_ep.ElasticBuffer(group, None, 0, 8, 256, 2, device="cpu", **options)


def test_variables_go_before_deep_eps_arguments_and_after_ours(monkeypatch):
    def timeouts():
        made = [low_latency(), low_latency(timeout=5), elastic(num_gpu_timeout_secs=7)]
        return [buffer._comm.status.timeout for buffer in made]

    assert timeouts() == [100, 5, 7]
    monkeypatch.setenv("LL_EP_TIMEOUT", "33")
    assert timeouts() == [33, 5, 33]
    monkeypatch.setenv("LL_EP_ROUTE", "direct")
    assert not elastic(allow_hybrid_mode=True).allow_hybrid_mode
    monkeypatch.setenv("LL_EP_ROUTE", "relay")
    with pytest.raises(ValueError, match=r"enable_shrink=True .* unset LL_EP_ROUTE"):
        low_latency(enable_shrink=True)
    monkeypatch.setenv("LL_EP_TRANSPORT", "ipc")
    assert elastic(transport="shm")._comm.transport == "shm"
    for make in (low_latency, elastic):
        with pytest.raises(ValueError, match="LL_EP_TRANSPORT=ipc does not exist on cpu"):
            make()


def test_the_line_says_where_early_sums_apply(monkeypatch, caplog):
    monkeypatch.setenv("LL_EP_REDUCE", "local")
    with caplog.at_level(logging.INFO, "ll_ep.deep_ep"):
        low_latency(), elastic()
    first, second = [each.message for each in caplog.records if each.name == "ll_ep.deep_ep"]
    assert re.search("serves DeepEP V1 on 1 ranks.*local sums in normal mode$", first)
    assert re.search("serves DeepEP V2 on 1 ranks.*local sums$", second)


@pytest.mark.slow
def test_a_program_that_knows_only_deep_ep():
    script = """
from deep_ep_cpp import EventHandle
import deep_ep
from deep_ep._C import Config
from deep_ep.utils.event import EventOverlap
assert (EventHandle, Config) == (deep_ep.EventHandle, deep_ep.Config)
deep_ep.Buffer(None, 2**21, device="cpu")
"""
    result = run([sys.executable, "-c", script], PYTHONPATH=f"{FOLDER}:{ROOT}")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(f"ll_ep {ll_ep.__version__} serves DeepEP V1") == 1


def test_what_it_lacks_is_named_and_can_be_probed_for():
    buffer = elastic()
    for owner, name in [
        (deep_ep, "HybridEPBuffer"),
        (buffer, "engram_write"),
        (deep_ep.EPBuffer, "lb_reduce_grads"),
        (deep_ep.Buffer, "internode_dispatch"),
    ]:
        assert not hasattr(owner, name)
        with pytest.raises(AttributeError, match=rf"shim for DeepEP has no \w+\.{name};"):
            getattr(owner, name)
    with pytest.raises(NotImplementedError, match="get_physical_domain_size"):
        deep_ep.get_physical_domain_size(None)


def test_queue_pairs_may_be_a_quotient():
    assert low_latency(num_qps_per_rank=256 / 8)._settings.local_experts == 32
    with pytest.raises(TypeError, match="num_qps_per_rank=nan"):
        low_latency(num_qps_per_rank=float("nan"))


def test_overlapping_callers_keep_most_sms():
    overlapping, alone = elastic(), elastic(prefer_overlap_with_compute=False)
    overlapping._all_sms = alone._all_sms = 132
    assert [each.get_theoretical_num_sms(256, 8) for each in (overlapping, alone)] == [16, 132]


def as_deep_eps_tests(group, folder):
    rank = group.rank()
    for nodes, options in [((1, 2), {}), ((2, 1), {"ranks_per_node": 1})]:
        buffer = elastic(group, **options)
        assert buffer.get_physical_domain_size() == nodes
        assert (buffer.num_rdma_ranks, buffer.num_nvlink_ranks) == nodes
        assert buffer.get_logical_domain_size() == deep_ep.get_logical_domain_size(group) == (1, 2)
        assert buffer.get_theoretical_num_qps(8) <= buffer.num_allocated_qps
    time.sleep(0.2 * rank)
    (folder / str(rank)).touch()
    buffer.barrier()
    assert len(list(folder.iterdir())) == 2
    envs.init_seed(5)
    assert (envs.get_global_seed(), envs.get_local_seed(), torch.initial_seed()) == (
        5,
        *[5 + rank] * 2,
    )


def test_domains_barriers_and_seeds(tmp_path):
    check_ranks(PAIR.world_size, as_deep_eps_tests, tmp_path)


def test_the_helpers_of_deep_eps_tests():
    assert (math.align(9, 4), math.align(8, 4), math.ceil_div(9, 4)) == (12, 8, 3)
    assert (math.safe_div(0, 0), math.safe_div(3, 2)) == (0, 1.5)
    math.inplace_unique(ids := torch.tensor([[1, 3, 1, -1], [2, 2, 2, 2]]), 4)
    assert ids.tolist() == [[3, 1, -1, -1], [2, -1, -1, -1]]
    scores = math.create_grouped_scores(torch.ones(2, 4), torch.tensor([[1], [0]]), 2)
    assert scores.tolist() == [[0, 0, 1, 1], [1, 1, 0, 0]]
    x = torch.randn(3, 256).bfloat16()
    pair = math.per_token_cast_to_fp8(x)
    assert 0 < math.calc_diff(math.per_token_cast_back(*pair), x) < 1e-3
    assert math.count_bytes(pair, None, [x]) == 3 * (256 + 8 + 512)
    assert math.hash_tensors(x, (x, pair[1])) == math.hash_tensor(pair[1])


@pytest.mark.slow
def test_a_compiled_caller_gets_the_same_bits(rng):
    v1, v2 = low_latency(), elastic()

    def hooks(x, ids, weights):
        rows, _, handle, _, hook = v1.low_latency_dispatch(
            x, ids, 8, 4, use_fp8=False, return_recv_hook=True
        )
        hook()
        out, _, hook = v1.low_latency_combine(rows * 2, ids, weights, handle, return_recv_hook=True)
        hook()
        return out + 1

    def normal(x, ids, weights):
        buffer = deep_ep.Buffer(
            None, v1.get_dispatch_config(1).get_nvl_buffer_size_hint(512, 1), device="cpu"
        )
        *layout, event = buffer.get_dispatch_layout(ids, 4, buffer.capture(), async_finish=True)
        event.current_stream_wait()
        rows, *_, handle, _ = buffer.dispatch(x + 1, num_tokens_per_expert=layout[2], topk_idx=ids)
        return buffer.combine(rows * 2, tuple(handle))[0] + 1

    def expanded(x, ids, weights):
        rows, _, _, handle, _ = v2.dispatch(x + 1, ids, weights, num_experts=4, do_expand=True)
        rows = rows[: handle.num_expanded_tokens] * handle.psum_num_recv_tokens_per_expert[-1]
        return v2.combine(rows, handle)[0] + handle.recv_src_metadata.sum() + handle.topk_idx.sum()

    def deferred(x, ids, weights):
        later = {"async_with_compute_stream": True, "defer_epilogue": True}
        rows, _, _, handle = v2.dispatch(x, ids, num_experts=4, do_cpu_sync=False, **later).wait()
        return v2.combine(rows * 2, handle, **later).wait()[0] + 1

    for caller in (hooks, normal, expanded, deferred):
        compiled = torch.compile(caller, backend="eager")
        for count in (8, 5):
            batch = tokens(ALONE, count, rng)
            assert torch.equal(compiled(*batch), caller(*batch))
    Trip(v1, ALONE, batch).dispatch().combine().verify()
