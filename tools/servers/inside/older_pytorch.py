"""Stand-ins for what vLLM asks of a newer PyTorch than a bundle's host has."""

import inspect
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes import split_module

from .witness import around


def returning_tuples(whole: GraphModule) -> GraphModule:
    """Has each part that returns one value return a tuple of it, as `tuple_return=True` does."""
    for call in whole.graph.find_nodes(op="call_module"):
        part = whole.get_submodule(call.target)
        output = part.graph.output_node()
        if not isinstance(output.args[0], Node):
            continue
        output.args = ((output.args[0],),)
        part.recompile()
        with whole.graph.inserting_after(call):
            item = whole.graph.call_function(operator.getitem, (call, 0))
        call.replace_all_uses_with(item, lambda user, item=item: user is not item)
    whole.recompile()
    return whole


def install() -> None:
    from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe

    if not hasattr(torch.Stream, "is_capturing"):
        fused_batched_moe._is_capturing_or_compiling = torch.cuda.is_current_stream_capturing
    if "tuple_return" in inspect.signature(split_module.split_module).parameters:
        return

    @around(split_module, "split_module")
    def _(original: Any, *args: Any, tuple_return: bool = False, **kwargs: Any) -> GraphModule:
        whole = original(*args, **kwargs)
        return returning_tuples(whole) if tuple_return else whole
