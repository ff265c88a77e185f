"""The real protocol over a hostile transport, and proof that this can fail."""

import signal

import pytest
from helpers import RELAY
from stress import SUCCESS, stress

DIRECT, HIDDEN = {"unmapped": True}, {"HOSTILE_HIDES_PUTS": "1"}
PUT = "transport::put_with_signal(me, peer, target, source, bytes, signal);"
APART = PUT.replace("signal);", "{signal.word}); transport::send_signal(me, peer, signal);")
ADD = "ADD_TO_WORD, me, peer, signal.word, nullptr, signal.amount);  // after the put"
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
    "no quiet between rounds": (DIRECT, {}, ("kernels/post.h", "transport::quiet(me);", ";")),
    "no flush": (DIRECT, HIDDEN, ("kernels/completion.h", "transport::flush(me);", ";")),
    "no flush by a relay": (RELAY, HIDDEN, ("kernels/dispatch_relay.h", "args.flushes", "false")),
    "no wait for credit": (
        DIRECT,
        {},
        ("sync/credits.h", " || !with_path(me, index, peer, has_credit)", ""),
    ),
    "too much credit": (DIRECT, {}, ("kernels/post.h", "return least;", "return least + 1;")),
    "no asking for credit": (DIRECT, {}, ("paths/put.h", "(block() == 0) ask_", "(false) ask_")),
    "a relay that does not wait for its node": (
        RELAY,
        {},
        ("sync/arrivals.h", "node_of(index) != node_of(me.index)", "index != me.index"),
    ),
}


@pytest.mark.parametrize(
    ("options", "variables"),
    [(DIRECT, {}), ({"unmapped": [1]}, HIDDEN), (RELAY, {}), (RELAY, HIDDEN)],
    ids=["direct", "some mapped, hidden puts", "relay", "relay, hidden puts"],
)
def test_the_protocol_survives(tmp_path, seed, options, variables):
    result = stress(tmp_path, options, seed, hostile=True, **variables)
    assert SUCCESS in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", SABOTAGE)
def test_it_fails_with(tmp_path, seed, fault):
    options, variables, edit = SABOTAGE[fault]
    result = stress(tmp_path, options, seed, hostile=True, edit=edit, **variables)
    noticed = "failed: " in result.stdout or result.returncode == -signal.SIGSEGV
    assert noticed, result.stdout + result.stderr
