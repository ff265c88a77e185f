"""The events of asynchronous calls."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from ..._calls.traced import outside_graph


class EventHandle:
    """What the current stream holds now. Without a GPU in use there is nothing to wait for."""

    @outside_graph
    def __init__(self) -> None:
        self._event = None
        if torch.cuda.is_initialized():
            self._event = torch.cuda.current_stream().record_event()

    @outside_graph
    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """An event, and the tensors in use until then. A `with` block waits for it as it ends."""

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: Sequence[torch.Tensor | None] | None = None,
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self._hook: Callable[[], Any] | None = None
        self._releases = False

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        if self._hook is not None:
            raise ValueError("this event has a hook already; wait for it first")
        self._hook = hook_after_wait

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """The first wait also runs the hook, and returns its result."""
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        result = hook() if hook else None
        if release_handle:
            self.event = self.extra_tensors = None
        return result

    def wait(self) -> Any:
        return self.current_stream_wait()

    def __call__(self, release_handle: bool = False) -> Self:
        """Says how the next `with` block waits."""
        self._releases = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        releases, self._releases = self._releases, False
        self.current_stream_wait(releases)
