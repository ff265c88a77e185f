"""A buffer's arguments, checked."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch

from .._abi.constants import LAYOUTS, MAX_BLOCKS
from .._abi.layout import HeapLayout
from .._abi.regions import RegionTable
from .._abi.shape import LIMITS, Shape, whole_number
from .._abi.topology import Topology
from .._devices import check_device, fp8_of, platform_of
from .._errors import BadArgument
from .._transports import TRANSPORTS
from .._version import __version__
from .expert_map import table_of

ROUTES = ("auto", "direct", "relay")
MAX_TIMEOUT = 1e9


class CommSettings(ABC):
    """What connecting the ranks depends on."""

    orders_all_launches = False  # across streams. Otherwise only those of one kind of call are
    expert_table: torch.Tensor | None = None
    has_check = True  # or else its calls are the only place to raise a rank's own errors

    def __init__(
        self,
        world_size: int,
        *,
        device: Any = None,
        transport: str = "auto",
        timeout: float = 60.0,
        on_timeout: str = "raise",
        unmapped: Any = False,
        ranks_per_node: int | None = None,
        route: str = "auto",
        prefers_nics: bool = False,  # to NVLink between hosts
    ) -> None:
        self.world_size, self.device = world_size, check_device(device)
        self.transport = _check_transport(transport, self.device)
        self.fp8 = fp8_of(self.device)
        self.timeout = _check_timeout(timeout)
        if on_timeout not in ("raise", "mask"):
            raise ValueError(f'on_timeout={on_timeout!r} is not supported; pass "raise" or "mask"')
        self.on_timeout, self.masking = on_timeout, on_timeout == "mask"
        self.unmapped, self.prefers_nics = _check_unmapped(unmapped, world_size), prefers_nics
        self.route, self.ranks_per_node = _check_route(route, self.masking), ranks_per_node
        if ranks_per_node is not None:
            most = LIMITS["world_size"]
            self.ranks_per_node = whole_number("ranks_per_node", ranks_per_node, 1, most)

    @abstractmethod
    def heap(self, topology: Topology) -> RegionTable: ...

    def shared_fields(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        return {
            "version": __version__,
            "device": platform_of(self.device),
            "fp8": self.fp8,
            "transport": self.transport,
            "on_timeout": self.on_timeout,
            "unmapped": sorted(self.unmapped),
            "ranks_per_node": self.ranks_per_node,
            "route": self.route,
        }

    def allows_mapping(self, rank: int, peer: int) -> bool:
        node_ranks = self.ranks_per_node or self.world_size
        share_a_node = rank // node_ranks == peer // node_ranks
        return rank == peer or (share_a_node and not {rank, peer} & self.unmapped)


class Settings(CommSettings):
    def __init__(
        self,
        shape: Shape,
        *,
        in_place: Any = (),
        max_sms: int | None = None,
        max_send_sms: int | None = None,
        expert_map: torch.Tensor | None = None,
        **comm: Any,
    ) -> None:
        super().__init__(shape.world_size, **comm)
        self.shape = shape
        self.in_place = _check_in_place(in_place)
        self.max_sms = check_sms("max_sms", max_sms)
        self.max_send_sms = check_sms("max_send_sms", max_send_sms)
        self.expert_map_size = None
        if expert_map is not None:
            self.expert_table = table_of(expert_map, shape.num_experts)
            self.expert_map_size = expert_map.shape

    @classmethod
    def of(
        cls,
        world_size: int,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        **options: Any,
    ) -> "Settings":
        return cls(Shape(world_size, num_experts, hidden, top_k, max_tokens, dtype), **options)

    def shared_fields(self) -> dict[str, Any]:
        own = {"in_place": sorted(self.in_place), "expert_map": self.expert_map_size}
        return super().shared_fields() | asdict(self.shape) | own

    def layout(self, topology: Topology) -> HeapLayout:
        replicas = self.expert_map_size[1] if self.expert_map_size else 0
        return HeapLayout(self.shape, topology, self.masking, self.in_place, replicas, fp8=self.fp8)

    def heap(self, topology: Topology) -> RegionTable:
        return self.layout(topology).heap


def check_sms(name: str, sms: Any) -> int:
    return MAX_BLOCKS if sms is None else whole_number(name, sms, 1, MAX_BLOCKS)


def _check_transport(transport: str, device: torch.device) -> str:
    names = ["auto", *TRANSPORTS[platform_of(device)]]
    if transport not in names:
        reason = f"does not exist on {device}"
        raise BadArgument.of("transport", transport, reason, f"pass one of {names}")
    return transport


def _check_route(route: Any, masking: bool) -> str:
    if route not in ROUTES:
        raise ValueError(f'route={route!r} is not supported; pass "auto", "direct" or "relay"')
    if route == "relay" and masking:
        reason = "cannot go with relays, since a dead relay cuts off its whole node"
        fix = 'pass route="auto" or on_timeout="raise"'
        raise BadArgument.of("on_timeout", "mask", reason, fix)
    return route


def _check_timeout(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout={timeout!r} is not a number; pass seconds, such as 60.0")
    if not 0 < float(timeout) <= MAX_TIMEOUT:
        raise ValueError(f"timeout={timeout} is out of range; pass seconds above 0, at most 1e9")
    return float(timeout)


def _check_unmapped(unmapped: Any, world_size: int) -> frozenset[int]:
    if isinstance(unmapped, bool):
        unmapped = range(world_size if unmapped else 0)
    if isinstance(unmapped, str) or not isinstance(unmapped, Iterable):
        raise TypeError(f"unmapped={unmapped!r} is not supported; pass True, False or some ranks")
    return frozenset(whole_number("unmapped", rank, 0, world_size - 1) for rank in unmapped)


def _check_in_place(in_place: Any) -> frozenset[str]:
    single = isinstance(in_place, str) or not isinstance(in_place, Iterable)
    layouts = [in_place] if single else list(in_place)
    if any(layout not in LAYOUTS for layout in layouts):
        raise ValueError(f"in_place={in_place!r} is not supported; name some of {list(LAYOUTS)}")
    return frozenset(layouts)
