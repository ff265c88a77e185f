"""Ranks may wait for a batch or a relayed call in any order, or never."""

import itertools

import numpy as np
import pytest
from helpers import PAIR, answer, assert_same_bits, batches, expected, join
from processes import check_ranks


def waiting_and_dropping(group, device, seed, options):
    rng, rank = np.random.default_rng(seed), group.rank()
    for dispatch, second in itertools.product(("dispatch", "dispatch_any"), repeat=2):
        with join(group, PAIR, device, timeout=10, **options) as buffer:

            def send(method, **options):
                batch = batches(PAIR, rng, [8 if method == "dispatch" else 20] * 2)[rank]
                return batch, getattr(buffer, method)(*batch.to(device), **options)

            batch, recv = send(dispatch)
            y = answer(buffer, recv)
            for combines_first, drops in itertools.product((False, True), repeat=2):
                if combines_first:
                    returning = buffer.combine(y, recv, async_op=True)
                _, sent = send(second, async_op=True)
                if not combines_first:
                    returning = buffer.combine(y, recv, async_op=True)
                if rank == 0:
                    sent.wait()
                elif drops:
                    del sent
                assert_same_bits(returning.wait(), expected(batch))
                if rank == 1:
                    buffer.check() if drops else sent.wait()
                buffer.check()
                group.barrier().wait()
            _, sent = send(second, async_op=True)
            if rank == 0:  # while the other closes
                sent.wait()


@pytest.mark.parametrize("options", [{}, {"ranks_per_node": 1, "route": "relay"}], ids=str)
def test_ranks_wait_in_different_orders_or_drop_a_call(device, seed, options):
    check_ranks(2, waiting_and_dropping, device, seed, options)
