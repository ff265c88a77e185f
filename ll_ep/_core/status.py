"""The words in host memory through which kernels report, and the errors that they stand for."""

import ctypes
from enum import IntEnum

import torch

from .._abi.constants import KINDS, Field, Refusal, Withheld
from .._abi.layout import status_layout
from .._errors import ConfigMismatch, Error, PeerTimeout, RoutingError, name_ranks
from .._transports.ticks import Ticks
from . import pauses

# The call, its argument, and what to pass instead.
_FIELDS = {
    Field.DISPATCH_QUANT: ("dispatch", "quant", "the same format"),
    Field.LAYOUT: ("dispatch", "layout", '"rank", with or without out, either on none or'),
    Field.RECV: ("combine", "recv", "the result of the same dispatch"),
    Field.REDUCE: ("combine", "reduce", "the same value"),
    Field.COMBINE_QUANT: ("combine", "quant", "the same value"),
    Field.SHAPE: (
        "dispatch",
        "shape",
        "the same most tokens, hidden size, experts, top-k and dtype",
    ),
    Field.GLOBAL_SCALE: ("dispatch", "global_scale", "the same value"),
    Field.OVERLAP: ("the layer", "overlap", "the same value"),
    Field.METHOD: ("dispatch", "method", "the tokens to the same method, with or without a bound,"),
    Field.BOUND: ("dispatch", "bound", "the same limit on the tokens, after a reset(),"),
    Field.ORIGIN: ("dispatch_again", "recv", "the result of the same dispatch, after a reset(),"),
}
_REFUSALS = {
    Refusal.TOO_MANY_TOKENS: "had too many tokens; see the error there",
    Refusal.NO_MEMORY: "had no room for the result; see the error there",
    Refusal.ROUTING_CHANGED: "changed topk_idx or the expert map during the call; leave both "
    "alone until wait() has returned",
}
_WITHHELD = {
    Withheld.DISPATCH_MISSED: "it had missed this rank's tokens, through a timeout or a mask; "
    "dispatch them again",
    Withheld.EXPERTS_FAILED: "its experts raised an exception; see the error on that rank, or "
    "with relays on its node",
}


class Reports(IntEnum):
    """Which errors to raise. Each level includes those before it."""

    TIMEOUTS = 1
    SHARED = 3  # those that every rank gets
    ALL = 5  # also those that spoil some tokens of this rank alone


class Status:
    def __init__(
        self, world: int, rank: int, device: torch.device, timeout: float, ticks: Ticks | None
    ) -> None:
        self._rank, self.timeout = rank, timeout
        self._ticks = ticks
        self.valid_ids = "below num_experts"
        block, pinned = status_layout(world), device.type == "cuda"
        self._pauses = pauses.watch() if pinned else None
        memory = torch.zeros(block.nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self.address = memory.data_ptr()
        self._words = {name: part.view(memory, torch.int64).numpy() for name, part in block.items()}
        self.alert = ctypes.c_int64.from_address(self.address + block["alert"].offset)
        self.clear()

    def clear(self) -> None:
        for words in self._words.values():
            words.fill(0)
        self.limit_waits(self.timeout)
        if self._ticks:
            self._words["ticks_address"].fill(self._ticks.address)
            self._words["tick_ns"].fill(self._ticks.period_ns)

    def limit_waits(self, seconds: float) -> None:
        """Takes effect on running kernels too."""
        self._words["timeout_ns"].fill(int(min(seconds, self.timeout) * 1e9))

    @property
    def has_reports(self) -> bool:
        names = ("mismatched", "refused", "bad_token", "withheld")
        return bool(self.alert.value) and any(self._words[name].any() for name in names)

    def raise_reported(self, which: Reports = Reports.ALL) -> None:
        """Raises a timeout until `clear`, and any other error once."""
        if not self.alert.value:
            return
        if which == Reports.ALL:
            self.alert.value = 0  # before reading, so that no later report is missed
        readers = (self._timed_out, self._mismatch, self._refusal, self._bad_route, self._withheld)
        for read in readers[:which]:
            if error := read():
                self.alert.value = 1  # there may be more
                raise error

    def _take_lowest(self, name: str) -> tuple[int, list[int]]:
        """The lowest code that is reported for any peer, and those peers."""
        codes = self._words[name]
        code = int(codes[codes > 0].min()) if codes.any() else 0
        ranks = (codes == code).nonzero()[0].tolist() if code else []
        codes[ranks] = 0
        return code, ranks

    def _timed_out(self) -> PeerTimeout | None:
        ranks = self._words["timed_out"].nonzero()[0].tolist()
        if not ranks:
            return None
        phase = KINDS[int(self._words["timeout_phase"]) - 1]
        if silent := self._words["silent"].nonzero()[0].tolist():
            return PeerTimeout(
                f"rank {self._rank} gave up waiting for {name_ranks(ranks)} in {phase}, as the "
                f"network gets no answer from {name_ranks(silent)}. The transport may soon end "
                "this process for that; restart the job",
                ranks,
                phase,
            )
        pause = self._pauses.explanation(self.timeout) if self._pauses else ""
        return PeerTimeout(
            f"rank {self._rank} gave up waiting for {name_ranks(ranks)} in {phase} "
            f"(timeout={self.timeout:g} s).{pause} If all ranks are alive, call reset() on "
            'each of them; to go on without a dead rank, make the buffer with on_timeout="mask"',
            ranks,
            phase,
        )

    def _mismatch(self) -> ConfigMismatch | None:
        code, ranks = self._take_lowest("mismatched")
        if not ranks:
            return None
        call, field, same = _FIELDS[Field(code)]
        return ConfigMismatch(
            f"rank {self._rank} and {name_ranks(ranks)} called {call} with different {field}, "
            f"so the combined tokens are NaN; pass {same} on every rank",
            field,
        )

    def _refusal(self) -> Error | None:
        code, ranks = self._take_lowest("refused")
        if not ranks:
            return None
        return Error(
            f"a dispatch on rank {self._rank} is void, because {name_ranks(ranks)} "
            f"{_REFUSALS[Refusal(code)]}"
        )

    def _bad_route(self) -> RoutingError | None:
        token = int(self._words["bad_token"]) - 1
        if token < 0:
            return None
        expert = int(self._words["bad_id"])
        self._words["bad_token"].fill(0)
        return RoutingError(
            f"topk_idx on rank {self._rank} routes token {token} to expert {expert}, so that token "
            f"combines to NaN; use ids {self.valid_ids}, or a negative id for no expert",
            token,
            expert,
        )

    def _withheld(self) -> Error | None:
        code, ranks = self._take_lowest("withheld")
        if not ranks:
            return None
        return Error(
            f"the tokens of rank {self._rank} that chose experts on {name_ranks(ranks)} combined "
            f"to NaN, because {_WITHHELD[Withheld(code)]}"
        )
