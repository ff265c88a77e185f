"""The words in host memory through which kernels report, and the errors that they stand for."""

import ctypes

import torch

from .._abi.layout import KINDS, status_block
from .._errors import ConfigMismatch, PeerTimeout, RoutingError, name_ranks

# In the order of csrc's Field.
_FIELDS = [
    ("dispatch", "quant", "the same format"),
    ("dispatch", "layout", '"rank", with or without out, either on none or'),
    ("combine", "recv", "the result of the same dispatch"),
    ("combine", "reduce", "the same value"),
    ("combine", "quant", "the same value"),
    ("dispatch", "shape", "the same most tokens, hidden size, experts, top-k and dtype"),
]


class Status:
    def __init__(self, world: int, rank: int, device: torch.device, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self.valid_ids = "below num_experts"
        block, pinned = status_block(world), device.type == "cuda"
        memory = torch.zeros(block.nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self.address = memory.data_ptr()
        self._words = {name: part.view(memory, torch.int64).numpy() for name, part in block.items()}
        self._alert = ctypes.c_int64.from_address(self.address + block["alert"].offset)
        self.clear()

    def clear(self) -> None:
        for words in self._words.values():
            words.fill(0)
        self.limit_waits(self._timeout)

    def limit_waits(self, seconds: float) -> None:
        """Takes effect on running kernels too."""
        self._words["timeout_ns"].fill(int(min(seconds, self._timeout) * 1e9))

    def raise_reported(self) -> None:
        """Raises a timeout until `clear`, and any other error once."""
        if not self._alert.value:
            return
        self._alert.value = 0  # before reading, so that no later report is missed
        error = self._timed_out() or self._mismatch() or self._bad_route()
        if error:
            self._alert.value = 1  # there may be more
            raise error

    def _timed_out(self) -> PeerTimeout | None:
        ranks = self._words["timed_out"].nonzero()[0].tolist()
        if not ranks:
            return None
        phase = KINDS[int(self._words["timeout_phase"]) - 1]
        return PeerTimeout(
            f"rank {self._rank} gave up waiting for {name_ranks(ranks)} in {phase} "
            f"(timeout={self._timeout:g} s). If all ranks are alive, call reset() on each of them; "
            'to go on without a dead rank, make the buffer with on_timeout="mask"',
            ranks,
            phase,
        )

    def _mismatch(self) -> ConfigMismatch | None:
        codes = self._words["mismatched"]
        if not codes.any():
            return None
        code = int(codes[codes > 0].min())
        ranks = (codes == code).nonzero()[0].tolist()
        codes[ranks] = 0
        call, field, same = _FIELDS[code - 1]
        return ConfigMismatch(
            f"rank {self._rank} and {name_ranks(ranks)} called {call} with different {field}, "
            f"so the combined tokens are NaN; pass {same} on every rank",
            field,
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
