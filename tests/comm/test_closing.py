"""No error is lost as a buffer ends."""

import gc

import pytest
import torch
from batch_trips import send_batches
from helpers import ALONE, PAIR, batches, join, send_all, unguarded, wait_all
from shims import each, join_shim, trips_for

import ll_ep
from ll_ep.compat import deep_ep


def with_a_bad_id(buffer, rng):
    x, ids, _ = batches(ALONE, rng)[0].to(buffer.device)
    if x.is_cuda:  # so that the host is ahead of the report
        torch.cuda._sleep(100_000_000)
    buffer.dispatch(x, ids.fill_(4))


def test_a_bad_id_in_the_last_call(device, rng):
    with pytest.raises(ll_ep.RoutingError), join(None, ALONE, device) as buffer:
        with_a_bad_id(buffer, rng)
    buffer.close()
    with pytest.raises(ll_ep.Error, match="closed"):
        buffer.check()


@pytest.mark.parametrize("collected", [False, True])
def test_a_timeout_in_the_last_call_is_raised_once(local, device, rng, collected):
    buffer = unguarded(local(PAIR, device, timeout=0.2))[0]
    wait_all(send_all([buffer], batches(PAIR, rng)))
    with pytest.raises(ll_ep.PeerTimeout):
        buffer.check() if collected else buffer.close()
    buffer.close()


def test_the_refusal_of_a_batch_that_nobody_has_waited_for(device, rng):
    with pytest.raises(ValueError, match="bound=3"), join(None, ALONE, device) as buffer:
        send_batches([buffer], batches(ALONE, rng), bound=3)


@pytest.mark.parametrize("ending", ["with", "finally", "dropped", "reset"])
def test_an_error_that_cannot_be_raised_is_logged(device, rng, caplog, ending):
    buffer = join(None, ALONE, device)
    with_a_bad_id(buffer, rng)
    if ending == "with":
        with pytest.raises(KeyError), buffer:
            raise KeyError
    elif ending == "finally":
        with pytest.raises(KeyError):
            try:
                raise KeyError
            finally:
                buffer.close()
    elif ending == "reset":
        buffer.reset()
        buffer.close()
    del buffer
    gc.collect()
    (record,) = caplog.records
    assert record.levelname == "ERROR" and "routes token 0 to expert 4" in record.message


def test_the_stand_in_raises_as_it_is_destroyed(device, rng):
    trips = trips_for([shim := join_shim(None, ALONE, device)], ALONE, rng)
    trips[0].ids.fill_(4)
    each(trips, "dispatch")
    with pytest.raises(ll_ep.RoutingError):
        shim.destroy()


@pytest.mark.parametrize("on_timeout", ["raise", "mask"])
def test_rows_that_repeat_a_routing_without_a_peer_are_nan(device, rng, on_timeout):
    sizes, options = (PAIR.max_tokens, PAIR.hidden, PAIR.top_k), {"on_timeout": on_timeout}
    shims = deep_ep.EPBuffer._local(2, *sizes, device=device, timeout=0.2, **options)
    inputs = [batch.to(device) for batch in batches(PAIR, rng, [8, 8])]
    defer = {"async_with_compute_stream": True, "defer_epilogue": True, "do_cpu_sync": False}
    sent = [shim.dispatch(*inputs[shim.rank_idx], num_experts=4, **defer) for shim in shims]
    handle, shims[0]._comm.order.siblings = wait_all(sent)[0][3], []
    assert shims[0].dispatch(inputs[0].x, handle=handle)[0].isnan().all()
    with pytest.raises(ll_ep.Error, match=r"waiting for rank 1|rank 1 took part in only one"):
        shims[0].destroy()
