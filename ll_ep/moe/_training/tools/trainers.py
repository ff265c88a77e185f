"""transformers' Trainer and accelerate, which save a model from one rank and load it on all.

All ranks call their saving methods, so there the experts can be gathered for the one that writes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from ...._errors import Error
from ...._tensors import class_if_loaded
from ..split import shards_in
from ..states import gathered
from .optimizers import shards_of
from .patching import around, overridden


def install() -> None:
    trainer, accelerator = "transformers.trainer", "accelerate.accelerator"
    around(trainer, "Trainer.save_model", _trainer_save_model)
    around(trainer, "Trainer._save_optimizer_and_scheduler", _trainer_save_optimizer)
    around(trainer, "Trainer._issue_warnings_after_load", _trainer_after_load)
    around(accelerator, "Accelerator.save_state", _accelerator_save_state)
    around(accelerator, "Accelerator.save_model", _accelerator_save_model)


@contextlib.contextmanager
def _whole_states(owners: Iterable[Any], writes: bool) -> Iterator[None]:
    """Collective: within it, these models and optimizers have whole states on a writing rank."""
    with contextlib.ExitStack() as overrides:
        for owner in owners:
            if any(shards_in(owner)) if isinstance(owner, nn.Module) else shards_of(owner):
                whole = gathered(owner.state_dict(), keep=writes)
                if writes:
                    overrides.enter_context(overridden(owner, "state_dict", whole.copy))
        yield


def _trainer_save_model(
    original: Callable[..., None],
    trainer: Any,
    output_dir: str | None = None,
    _internal_call: bool = False,
) -> None:
    model = trainer.model
    saves_adapters = isinstance(model, class_if_loaded("peft", "PeftModel"))
    with contextlib.ExitStack() as stack:
        if any(shards_in(model)) and not saves_adapters:
            stack.enter_context(_whole_states([model], trainer.args.should_save))
            # Resuming does not undo the renaming with which a model is saved by default.
            if _internal_call and hasattr(model, "save_pretrained"):
                save = functools.partial(model.save_pretrained, save_original_format=False)
                stack.enter_context(overridden(model, "save_pretrained", save))
        original(trainer, output_dir, _internal_call)


def _trainer_save_optimizer(
    original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any
) -> None:
    with _whole_states(filter(None, [trainer.optimizer]), trainer.args.should_save):
        original(trainer, *args, **kwargs)


def _trainer_after_load(original: Callable[..., None], trainer: Any, load_result: Any) -> None:
    """The Trainer would only warn, and go on with the experts that it had."""
    for prefix, _, shard in shards_in(trainer.model):
        if missing := [name for name in shard.names if prefix + name in load_result.missing_keys]:
            raise Error(
                f"the checkpoint has no {prefix}{missing[0]}; if it has the experts under other "
                "names, save it again with save_pretrained(..., save_original_format=False)"
            )
    original(trainer, load_result)


def _writes(accelerator: Any) -> bool:
    on_each_node = accelerator.project_configuration.save_on_each_node
    return accelerator.is_local_main_process if on_each_node else accelerator.is_main_process


def _accelerator_save_state(
    original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any
) -> Any:
    with _whole_states([*accelerator._models, *accelerator._optimizers], _writes(accelerator)):
        return original(accelerator, *args, **kwargs)


def _accelerator_save_model(
    original: Callable[..., Any], accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    inner = [accelerator.unwrap_model(model)] if any(shards_in(model)) else []
    with _whole_states(inner, _writes(accelerator)):
        return original(accelerator, model, *args, **kwargs)
