"""A tensor that holds this rank's experts, and knows that it is part of a larger one.

A DTensor says the same, but splits unevenly in another way than a buffer does, needs a
torch.distributed group, does not mix with plain tensors in one clipping or optimizer, and is
refused by accelerate under DDP.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._errors import Error
from .._slots import UNUSED
from . import reductions
from .reductions import Reduction
from .split import LABEL, Split, experts_in_label

_as_plain_tensors = torch._C.DisableTorchFunctionSubclass
_never_compiled = torch._disable_dynamo  # unlike torch.compiler.disable, it imports nothing yet

# Besides PyTorch's pointwise operators, these give a result that is split as their input is.
_KEEP_THE_SPLIT = frozenset(
    (
        *("detach", "clone", "contiguous", "to", "type", "cpu", "cuda", "pin_memory"),
        *("float", "double", "half", "bfloat16", "isfinite", "masked_fill", "where"),
        *("view", "reshape", "flatten", "ravel", "cat", "concat", "concatenate"),
        *("__rsub__", "__rdiv__", "__rtruediv__", "__rpow__", "__invert__", "__and__", "__or__"),
    )
)
# Tools use these to put all parameters in one vector, which they then treat as a replica.
_PACKING = frozenset(("cat", "concat", "concatenate", "flatten_dense_tensors"))
# The place of the group among each one's arguments.
REPLICA_COLLECTIVES = {"all_reduce": 2, "all_reduce_coalesced": 2, "broadcast": 2, "reduce": 3}


class ExpertShard(Tensor):
    """This rank's experts, or their gradient or state, along the first dimension.

    Its shape and memory are those of the local part. Elementwise results are shards again, and a
    sum, norm or extreme over the experts is collective and covers all ranks'.
    """

    _ll_ep_split: Split

    @classmethod
    @_never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call(function, args, kwargs or {})

    def to_local(self) -> Tensor:
        """This rank's part as a plain tensor, with the same memory. Gradients flow through it."""
        with _as_plain_tensors():
            return self.as_subclass(Tensor)

    def full_tensor(self) -> Tensor:
        """Collective: all ranks' experts as a plain tensor, without a gradient."""
        return gather(self).to(self.device)

    @functools.cached_property
    def _plain(self) -> Tensor:
        """What inference uses, which thus never pays for `__torch_function__`.

        It is a parameter so that the compiler's CUDA graphs use it where it lies. It is
        made of `data`, since a view would refer back to this and never be collected.
        """
        with torch.inference_mode(False):
            return nn.Parameter(self.to_local().data, requires_grad=False)

    @property  # type: ignore[override]
    @_never_compiled
    def data(self) -> Tensor:
        return mark(self.to_local().data, split_of(self))

    @data.setter
    @_never_compiled
    def data(self, value: Tensor) -> None:
        with _as_plain_tensors():
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        _renew_plain(self)

    @property
    @_never_compiled
    def grad(self) -> Tensor | None:
        with _as_plain_tensors():
            grad = Tensor.grad.__get__(self)  # type: ignore[union-attr]
        return grad if grad is None else mark(grad, split_of(self))

    @grad.setter
    @_never_compiled
    def grad(self, value: Tensor | None) -> None:
        with _as_plain_tensors():
            Tensor.grad.__set__(self, value)  # type: ignore[union-attr]

    def module_load(self, other: Tensor, assign: bool = False) -> Tensor:
        return mark(self.to_local().data.module_load(other, assign), split_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), mark(copy.deepcopy(_unmarked(self)), split_of(self)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A plain tensor, so that reading a file needs no ll_ep. An attribute says what it has."""
        plain = _unmarked(self)
        setattr(plain, LABEL, split_of(self).label)
        return plain.__reduce_ex__(protocol)

    # These three are how torch.distributed.checkpoint asks a tensor for its place in the whole.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(torch.Size((first, *[0] * (self.ndim - 1))), part.shape)
            for first, part in _chunks_of(self)
        ]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        chunks = {chunk.offsets: chunk for chunk in self.__create_chunk_list__()}  # one replica
        properties = metadata.TensorProperties.create_from_tensor(self)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(key, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, whole_shape(self)),
            )
            for chunk in chunks.values()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        chunks = _chunks_of(self)
        found = [number for number, (first, _) in enumerate(chunks) if first == index.offset[0]]
        # Replicas have the same offset. A load names each by its number, and a save takes any.
        return chunks[index.index if index.index in found else found[0]][1]


def _chunks_of(shard: ExpertShard) -> list[tuple[int, Tensor]]:
    """Runs of consecutive experts: the first one's number, and their rows."""
    split, rows = split_of(shard), shard.to_local()
    if split.placement is None:
        return [(split.own.start, rows)] if split.own else []
    return [(each, rows[row : row + 1]) for row, each in enumerate(split.held) if each != UNUSED]


def mark(tensor: Tensor, split: Split) -> Tensor:
    """Makes the very object a shard, so that an optimizer which has it goes on working."""
    if type(tensor) is not ExpertShard:
        if isinstance(tensor, nn.Parameter):
            vars(tensor)["_is_param"] = True  # by which PyTorch knows a parameter of another class
        tensor.__class__ = ExpertShard
    vars(tensor)["_ll_ep_split"] = split
    if "_plain" not in vars(tensor):
        _renew_plain(tensor)
    return tensor


def _renew_plain(shard: Any) -> None:
    vars(shard).pop("_plain", None)
    if vars(shard).get("_is_param"):
        shard._plain  # noqa: B018 (it has to exist before torch.compile looks for it)


def _unmarked(shard: ExpertShard) -> Tensor:
    plain = shard.to_local().detach()
    return nn.Parameter(plain, shard.requires_grad) if isinstance(shard, nn.Parameter) else plain


# A checkpoint may be written by another process, which has to know the split as well.
ForkingPickler.register(ExpertShard, lambda shard: (mark, (_unmarked(shard), split_of(shard))))


def split_of(shard: ExpertShard) -> Split:
    return shard._ll_ep_split


def local(tensor: Any) -> Any:
    """For the layer's own arithmetic: a shard as a plain tensor, and anything else as it is."""
    if type(tensor) is not ExpertShard:
        return tensor
    return tensor.to_local() if torch.is_grad_enabled() else tensor._plain


def own_part(tensor: Tensor, split: Split, where: str, label: Any = None) -> Tensor:
    """Of an entry of a saved state, which may be whole. Another rank's is refused.

    `label` is the state's, for an entry that does not say itself which experts it has.
    """
    if type(tensor) is ExpertShard:
        held, tensor = split_of(tensor).held, tensor.to_local().detach()
    elif own_label := getattr(tensor, LABEL, None):  # a shard that has been through a file
        held = experts_in_label(own_label)
    elif label is not None and tensor.shape[:1] == (len(experts_in_label(label)),):
        held = experts_in_label(label)
    elif not split.is_whole and tensor.shape[:1] == (split.experts,):
        return rows_for(tensor, split.held)
    else:
        return tensor
    rows = split.rows_in(held, where)
    return tensor if rows is None else rows_for(tensor, rows)


def rows_for(tensor: Tensor, experts: Sequence[int]) -> Tensor:
    """A copy, since a view would keep all rows alive. An unused slot gets the first."""
    rows = torch.tensor([max(each, 0) for each in experts], dtype=torch.int64, device=tensor.device)
    return tensor[rows]


def whole_shape(shard: ExpertShard) -> torch.Size:
    split = split_of(shard)
    if len(shard) != len(split.own):
        raise Error(
            f"a tensor of shape {list(shard.shape)} belongs to {split} but has no entry for each, "
            "so it is no part of a whole; save it with torch.save, in a file for each rank"
        )
    return torch.Size((split.experts, *shard.shape[1:]))


def gather(shard: ExpertShard) -> Tensor:
    """Collective: the whole tensor, on the CPU."""
    split, part = split_of(shard), shard.to_local().detach().cpu()
    raw = part.clone(memory_format=torch.contiguous_format).view(torch.uint8)  # FP8 has no pickle
    purpose = f"gathering {part.dtype} {list(part.shape[1:])}"
    whole = torch.cat(split.all_gather(purpose, raw))
    slots = None if split.placement is None else split.first_slots(purpose)
    whole_shape(shard)
    return (whole if slots is None else rows_for(whole, slots)).view(part.dtype)


def require_same_placement(what: str, tensors: Iterable[Any]) -> None:
    """For tensors whose rows are about to be taken for the same experts."""
    splits = [split_of(each) for each in tensors if type(each) is ExpertShard]
    if any(each.placement != splits[0].placement for each in splits):
        raise Error(
            f"{what} would mix experts that different expert maps have placed; after a move, make "
            "optimizers and copies of the weights anew, or move the experts back first"
        )


def require_replicas(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """For a call of one of `REPLICA_COLLECTIVES`."""
    place = REPLICA_COLLECTIVES[name]
    shard = next((each for each in _flat(args, kwargs) if type(each) is ExpertShard), None)
    group = args[place] if place < len(args) else kwargs.get("group")
    if isinstance(group, str):  # a functional collective's
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    if shard is not None and not split_of(shard).is_replicated_in(group, shard.device):
        raise Error(
            f"{name} would mix this rank's {split_of(shard)} with other experts; leave the "
            "experts out, or use a group whose ranks hold the same ones, or pass to_local()"
        )


def _flat(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """A call's arguments, with the items of each list in its place."""
    given = (*args, *kwargs.values())
    return [item for each in given for item in (each if type(each) in (list, tuple) else [each])]


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs any of PyTorch's functions, for arguments among which is a shard."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    with _as_plain_tensors():
        if name in REPLICA_COLLECTIVES:
            require_replicas(name, args, kwargs)
            return function(*args, **kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(function, *args)
        if name in ("_foreach_norm", "_foreach_max"):
            return _reduce_each(name.removeprefix("_foreach_"), function, args, kwargs)
        if function is torch.autograd.grad:
            return _mark_each(function(*args, **kwargs), args[1])
        if name.startswith("_foreach_"):
            lists = [each for each in args if type(each) in (list, tuple)]
            for operands in zip(*lists, strict=False):
                require_same_placement(name, operands)
            return _mark_each(function(*args, **kwargs), args[0])
        return _call_for_one_result(name, function, args, kwargs)


def _call_for_one_result(
    name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    flat = _flat(args, kwargs)
    tensors = [each for each in flat if isinstance(each, Tensor) and each.ndim]
    shards = [each for each in tensors if type(each) is ExpertShard]
    if not shards:
        return function(*args, **kwargs)
    split = split_of(shards[0])
    # A caller that brings plain tensors of its own to a shard is working on this rank's part.
    is_local = len(shards) < len(tensors)
    unpacks = name == "view_as" and tensors[0].ndim == 1 and tensors[0] is not shards[0]
    if is_local and (name in _PACKING or unpacks):
        raise reductions.not_over_ranks("a vector of all parameters", split)
    if name in reductions.NAMES and len(tensors) == 1:
        rest = {key: value for key, value in kwargs.items() if value is not shards[0]}
        reduction = Reduction(name, function, args[1:], rest)
        if reduction.spans_experts(shards[0]):
            return reduction.over_ranks(shards[0].to_local(), split)
    if len(shards) > 1 and _pairs_rows(name):
        require_same_placement(name, shards)
    result = function(*args, **kwargs)
    if name in ("set_", "resize_", "resize_as_") and type(result) is ExpertShard:
        _renew_plain(result)
    if is_local or type(result) is not Tensor or any(result is each for each in flat):
        return result
    if result.ndim == 0 and name != "__getitem__" and not name.startswith("new_"):
        raise reductions.not_over_ranks(name, split)
    keeps_all = name == "__getitem__" and _takes_all_experts(args[1], shards[0].ndim)
    return mark(result, split) if keeps_all or _keeps_the_split(name) else result


def _takes_all_experts(index: Any, dimensions: int) -> bool:
    first, *rest = index if isinstance(index, tuple) and index else [index]
    if first is Ellipsis:
        return len(rest) < dimensions
    return isinstance(first, slice) and first == slice(None)


@functools.cache
def _keeps_the_split(name: str) -> bool:
    if name in _KEEP_THE_SPLIT or name in reductions.NAMES or name.endswith("_like"):
        return True
    operator = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in operator.overloads()] if operator else []
    return any(torch.Tag.pointwise in each.tags for each in overloads)


def _pairs_rows(name: str) -> bool:
    """Whether it combines its arguments row by row, in place or not."""
    stem = name.strip("_")
    is_augmented = name.startswith("__i") and _keeps_the_split(stem[1:])  # such as `+=`
    return name not in _PACKING and (stem == "copy" or is_augmented or _keeps_the_split(stem))


def _mark_each(results: Any, sources: Any) -> Any:
    """For a function that gives a result for each of `sources`, if it is not in place."""
    if isinstance(results, list | tuple) and isinstance(sources, list | tuple):
        for result, source in zip(results, sources, strict=True):
            if type(source) is ExpertShard and result is not None:
                mark(result, split_of(source))
    return results


def _reduce_each(
    name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Tensor, ...]:
    def of_one(tensor: Tensor, *rest: Any, **named: Any) -> Tensor:
        return function([tensor], *rest, **named)[0]

    reduction = Reduction(name, of_one, args[1:], kwargs)
    plain = [each for each in args[0] if type(each) is not ExpertShard]
    of_plain = iter(function(plain, *args[1:], **kwargs) if plain else ())
    return tuple(
        reduction.over_ranks(each.to_local(), split_of(each))
        if type(each) is ExpertShard
        else next(of_plain)
        for each in args[0]
    )


def _unscale(
    function: Callable[..., None], grads: Sequence[Tensor], found_inf: Tensor, factor: Tensor
) -> None:
    """GradScaler's check. If any rank's experts have overflowed, all ranks skip the step."""
    function(grads, found_inf, factor)
    for split in dict.fromkeys(split_of(each) for each in grads if type(each) is ExpertShard):
        found_inf.fill_(max(split.all_gather("the check for overflow", found_inf.item())))
