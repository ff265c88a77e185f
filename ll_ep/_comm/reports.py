"""The errors that the kernels' codes stand for."""

from .._abi.constants import Field, Halt, Refusal, Withheld
from .._errors import ConfigMismatch, Error, PeerTimeout, RoutingError, name_ranks

_RESET = "call reset() on every rank"
# The call, its argument, and what to pass instead.
_ARGUMENTS = {
    Field.RECV: ("combine", "recv", "the result of the same dispatch"),
    Field.COMBINE_METHOD: (
        "combine",
        "method",
        "a result to combine, to combine_weights or to a backward pass alike",
    ),
    Field.REDUCE: ("combine", "reduce", "the same value"),
    Field.COMBINE_QUANT: ("combine", "quant", "the same value"),
    Field.PURPOSE: ("dispatch", "method", ""),
    Field.METHOD: ("dispatch", "method", "the tokens to the same method, with or without a bound,"),
    Field.ORIGIN: ("dispatch_again", "recv", "the result of the same dispatch"),
    Field.TAG: ("dispatch", "tag", ""),
    Field.BOUND: ("dispatch", "bound", "the same limit on the tokens"),
    Field.SHAPE: (
        "dispatch",
        "shape",
        "the same most tokens, hidden size, experts, top-k and dtype",
    ),
    Field.DISPATCH_QUANT: ("dispatch", "quant", "the same format, and the same form of scales,"),
    Field.OVERLAP: ("the layer", "overlap", "the same value"),
    Field.LAYOUT: ("dispatch", "layout", '"rank", with or without out, either on none or'),
    Field.GLOBAL_SCALE: ("dispatch", "global_scale", "the same value"),
    Field.POSITION: ("dispatch", "position", ""),
}
# How ranks were found to be out of step, if that says more than a different argument.
_SIGNS = {
    Field.PURPOSE: "A plain call, a layer's or one of a backward pass has met another kind",
    Field.TAG: "They are in different layers, or their calls have different tags",
    Field.POSITION: "They did not raise an earlier error in place of the same call",
}
# What a rank has done, and what to do instead.
_HALTS = {
    Halt.OUT_OF_TURN: (
        "replayed a graph while a call was outstanding, so the two got each other's rows",
        "wait() before a replay",
    ),
    Halt.SLOT_OVERWRITTEN: (
        "replayed a graph while a result was held in place, which overwrote it",
        "combine such a result before a replay",
    ),
}
_REFUSALS = {
    Refusal.TOO_MANY_TOKENS: "had too many tokens; see the error there",
    Refusal.NO_MEMORY: "had no room for the result; see the error there",
    Refusal.ROUTING_CHANGED: "changed topk_idx or the expert map from another stream or thread "
    "during the call; order that after it",
    Refusal.PEERS_CHANGED: "took part in only one of it and the dispatch that it repeats; "
    "dispatch the tokens afresh",
}
_WITHHELD = {
    Withheld.DISPATCH_MISSED: "it had missed this rank's tokens, through a timeout or a mask; "
    "dispatch them again",
    Withheld.EXPERTS_FAILED: "its experts raised an exception; see the error on that rank, or "
    "with relays on its node",
}


class VoidDispatch(Error):
    """A rank has refused a batch, which it raises for by itself."""


def timeout(rank: int, peers: list[int], phase: str, seconds: float, remark: str) -> PeerTimeout:
    error = PeerTimeout(
        f"rank {rank} gave up waiting for {name_ranks(peers)} in {phase} "
        f"after {seconds:g} s{remark}",
        peers,
        phase,
        fix="if all ranks are alive, call reset() on each of them, and consider a longer timeout. "
        'To go on without a dead rank, make the buffer with on_timeout="mask"',
    )
    error.seconds = float(seconds)
    return error


def silence(rank: int, peers: list[int], phase: str, silent: list[int]) -> PeerTimeout:
    return PeerTimeout(
        f"rank {rank} gave up waiting for {name_ranks(peers)} in {phase}, as the network gets no "
        f"answer from {name_ranks(silent)}. The transport may soon end this process for that; "
        "restart the job",
        peers,
        phase,
    )


def halt(rank: int, peers: list[int], code: int) -> Error:
    if code == Halt.MASKED_BY_PEER:
        problem = f"rank {rank} has been masked by {name_ranks(peers)}, so its results are void"
        return Error(problem, fix=f"stop it, or to readmit it {_RESET}")
    if code == Halt.OTHER_EXPERT_MAP:
        return ConfigMismatch(
            f"the expert_map of {name_ranks(peers)} lists an expert of rank {rank} for an id that "
            "this rank's own map does not, so the combined tokens are NaN",
            "expert_map",
            fix=f"set maps of one placement on all ranks at the same step, and {_RESET}",
        )
    if code == Halt.CHOICES_CHANGED:  # only an engine's plug-in sums such a call early
        return Error(
            f"rank {rank} changed topk_idx or topk_weights between a dispatch and its combine, "
            "whose outputs were summed on their way, so those tokens are NaN; "
            "set LL_EP_REDUCE=exact for this model"
        )
    if code < Halt.OUT_OF_STEP:
        deed, instead = _HALTS[Halt(code)]
        return Error(f"rank {rank} {deed}", fix=f"{_RESET}, and {instead}")
    field = Field(code - Halt.OUT_OF_STEP)
    call, argument, _ = _ARGUMENTS[field]
    sign = _SIGNS.get(field, f"They called {call} with different {argument}")
    return ConfigMismatch(
        f"rank {rank} and {name_ranks(peers)} are out of step, so the combined tokens are NaN. "
        f"{sign}",
        argument,
        fix=f"{_RESET}, and make the same calls in the same order on all",
    )


def forgotten(call: str) -> Error:
    return Error(f"this {call} was sent before reset()", fix="send it again")


def interruption(rank: int, call: str) -> Error:
    return Error(f"rank {rank} was interrupted in the middle of a {call}", fix=_RESET)


def mismatch(rank: int, peers: list[int], code: int) -> ConfigMismatch:
    call, argument, same = _ARGUMENTS[Field(code)]
    return ConfigMismatch(
        f"rank {rank} and {name_ranks(peers)} called {call} with different {argument}, "
        "so the combined tokens are NaN",
        argument,
        fix=f"pass {same} on every rank",
    )


def refusal(rank: int, peers: list[int], code: int) -> VoidDispatch:
    return VoidDispatch(
        f"a dispatch on rank {rank} is void, because {name_ranks(peers)} {_REFUSALS[Refusal(code)]}"
    )


def withheld(rank: int, peers: list[int], code: int) -> Error:
    return Error(
        f"the tokens of rank {rank} that chose experts on {name_ranks(peers)} combined "
        f"to NaN, because {_WITHHELD[Withheld(code)]}"
    )


def bad_route(rank: int, token: int, expert: int, valid_ids: str) -> RoutingError:
    return RoutingError(
        f"topk_idx on rank {rank} routes token {token} to expert {expert}, so that token "
        f"combines to NaN; use ids {valid_ids}, or a negative id for no expert",
        token,
        expert,
    )
