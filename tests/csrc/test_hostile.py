"""The real protocol over a hostile transport, and proof that this can fail."""

import signal

import pytest
from helpers import RELAY
from stress import POLLING, SUCCESS, stress

DIRECT, HIDDEN = {"unmapped": True}, {"HOSTILE_HIDES_PUTS": "1"}
SUMMING = {"ranks_per_node": 2, "route": "relay"}  # relays sum only for nodes that are subtrees
PUT = "transport::put_with_signal(me, me.peers[recipient], put.target, put.source,"
APART = f"{PUT} put.bytes, {{put.signal.word}}); with_bytes = false; {PUT}"
ADD = "ADD_TO_WORD, me, peer, signal.word, nullptr, signal.amount);  // after the put"
CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)  # of a rank that follows a wrong manifest
# The buffers' options, the transport's, and the edit.
SABOTAGE = {
    "a signal apart from its put": (
        DIRECT,
        {},
        ("kernels/post.h", PUT, APART),
    ),
    "a signal that is a plain write": (
        DIRECT,
        {},
        ("transport/copy.h", ADD, "SET_WORD, me, peer, signal.word, nullptr, signal.sum);"),
    ),
    "one slot of staging": (DIRECT, {}, ("heap.h", "(region, slot_of(epoch))", "(region, 0)")),
    "no quiet between rounds": (
        DIRECT,
        {},
        ("kernels/combine_post.h", "transport::quiet(me);", ";"),
    ),
    "a first chunk that stands for all": (
        DIRECT,
        {},
        ("paths/put.h", "landed_chunks(signal, epoch) < chunks", "!announces(signal, epoch)"),
    ),
    "rows that are copied before their chunk": (
        RELAY,
        {},
        ("sync/landing.h", "shared_min(&landed, chunks);", ""),
    ),
    "no flush": (DIRECT, HIDDEN, ("kernels/completion.h", "transport::flush(me);", ";")),
    "no flush by a relay": (
        RELAY,
        HIDDEN,
        ("kernels/dispatch_relay.h", "transport::flush(me);", ";"),
    ),
    "no wait for a relay's flush": (
        RELAY,
        HIDDEN,
        ("kernels/dispatch_fetch.h", "args.flushes", "false"),
    ),
    "an old signal of a rank behind a relay": (
        SUMMING,
        {},
        ("paths/relay.h", "parity_of(peers) == parity_of(relayed)", "true"),
    ),
    "no wait for credit": (
        DIRECT,
        {},
        ("sync/credits.h", " && with_path(me, index, peer, has_received)", ""),
    ),
    "too much credit": (
        DIRECT,
        {},
        ("paths/put.h", "{epoch_of(me, kind, RECEIVE),", "{epoch_of(me, kind, RECEIVE) + 1,"),
    ),
    "no asking for credit": (DIRECT, {}, ("paths/put.h", "(block() == 0) ask_", "(false) ask_")),
    "a relay that does not wait for its node": (
        SUMMING,
        {},
        ("sync/joining.h", "? ABSENTEE :", "? 0 :"),
    ),
    "a rank that goes on without telling its node": (
        SUMMING,
        {},
        ("sync/joining.h", "!propose(false)", "true"),
    ),
    "rows that are not awaited": (POLLING, {}, ("rows/polled.h", "--looks_left < 0", "true")),
    "an escape before its word": (POLLING, {}, ("rows/polled.h", "release_fence();", "")),
    "no blanking": (POLLING, {}, ("sync/small_calls.h", "offset < bytes;", "false;")),
    "polling beyond the blanks": (
        POLLING,
        {},
        (
            "sync/small_calls.h",
            "lines <= (word >> first_bit(epoch) & FIELD)",
            "(word >> first_bit(epoch) & FIELD)",
        ),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (DIRECT, {}),
        ({"unmapped": [1]}, HIDDEN),
        (RELAY, {}),
        (RELAY, HIDDEN),
        (SUMMING, HIDDEN),
        (POLLING, {}),
    ],
    ids=[
        "direct",
        "some mapped, hidden puts",
        "relay",
        "relay, hidden puts",
        "node sums",
        "polled rows",
    ],
)
def test_the_protocol_survives(tmp_path, seed, options, variables):
    result = stress(tmp_path, options, seed, hostile=True, **variables)
    assert SUCCESS in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", SABOTAGE)
def test_it_fails_with(tmp_path, seed, fault):
    """The threads' timing decides whether a race shows. One of these hides in 2% of the runs."""
    options, variables, edit = SABOTAGE[fault]
    for attempt in range(3):
        folder = tmp_path / str(attempt)
        result = stress(folder, options, seed + attempt, hostile=True, edit=edit, **variables)
        if "failed: " in result.stdout or -result.returncode in CRASHES:
            return
        assert SUCCESS in result.stdout, f"status {result.returncode}: {result.stderr}"
    pytest.fail("three runs were exact, so the stress does not show this fault")
