"""Finds out which ranks are alive, where a collective would fail or hang on a dead one."""

import json
import time

import torch.distributed as dist

_POLL_SECONDS = 0.002


class RollCall:
    """It goes through the store that a process group was set up with."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store = dist.PrefixStore("ll_ep/roll call", group.get_group_store())
        self._rank, self._ranks, self._number = group.rank(), range(group.size()), 0

    def absent(self, timeout: float) -> list[int]:
        """The ranks that have not called this in time. All that have get the same answer."""
        store, deadline = self._store, time.monotonic() + timeout
        while store.check([verdict := f"{self._number}/verdict"]):  # over, with or without us
            self._number += 1
        keys = [f"{self._number}/{rank}" for rank in self._ranks]
        store.set(keys[self._rank], "here")
        while not (store.check(keys) or store.check([verdict]) or time.monotonic() > deadline):
            time.sleep(_POLL_SECONDS)
        seen = [rank for rank, key in enumerate(keys) if not store.check([key])]
        absent = json.loads(store.compare_set(verdict, "", json.dumps(seen)))  # the first counts
        return self.absent(timeout) if self._rank in absent else absent
