"""The loaded kernels of the comms that were made together in one process."""

from .. import _jit
from .._abi.layout import HeapLayout
from .._jit import Program, Runtime
from .._transports import Transport


class Programs:
    """They are unloaded with the last comm."""

    def __init__(self, transport: Transport, comms: int) -> None:
        self.transport, self._comms = transport, comms
        self._loaded: dict[str, tuple[Runtime, bool]] = {}

    def program_for(self, layout: HeapLayout) -> Program:
        return Program(layout, self.transport.puts)

    def has(self, program: Program) -> bool:
        return _key(program) in self._loaded

    def load(self, program: Program) -> Runtime:
        if (key := _key(program)) not in self._loaded:
            runtime, attached = (
                _jit.load(program, self.transport.device),
                program.layout.topology.has_put_peers,
            )
            if attached:
                self.transport.attach(runtime)
            self._loaded[key] = runtime, attached
        return self._loaded[key][0]

    def release(self) -> None:
        self._comms -= 1
        while self._loaded and not self._comms:
            runtime, attached = self._loaded.popitem()[1]
            if attached:
                self.transport.detach(runtime)
            runtime.unload()


def _key(program: Program) -> str:
    """Programs that are the same for one platform are the same for all."""
    return program.config("cpu")
