"""The model that a checkpoint's config.json describes, without its weights."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from ..._abi.shape import DTYPES
from .._models import experts_in

# Of the models that write text, those that read only text come first.
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")
# Without an answer transformers would ask on stdin, and the other ranks would wait.
_NO_CODE = {"trust_remote_code": False}

Options = dict[str, Any]


def outline_of(folder: Path, dtype: torch.dtype | None, options: Options) -> tuple[Any, Options]:
    """The model on the meta device, and the options that are left for `from_pretrained`."""
    options = dict(options)
    given = [name for name in ("trust_remote_code", "code_revision") if name in options]
    code = _NO_CODE | {name: options.pop(name) for name in given}
    source = options.pop("config", folder)
    if isinstance(source, transformers.PreTrainedConfig):
        return _on_meta(copy.deepcopy(source), dtype, code), options
    stated, _ = transformers.PreTrainedConfig.get_config_dict(source)
    own = _own_config_class(stated)
    if own is None or (code["trust_remote_code"] and stated.get("auto_map")):
        try:
            config, left = transformers.AutoConfig.from_pretrained(
                source, return_unused_kwargs=True, **code, **options
            )
            model = _on_meta(config, dtype, code)
            experts_in(model)
            return model, left
        except Exception as error:  # most remote code is older than ExpertsInterface
            if own is None:
                raise
            warnings.warn(
                f"the remote code of {folder} cannot be sharded ({error}), "
                f"so transformers' own {own.model_type} takes its place",
                stacklevel=1,
            )
    stated["model_type"] = own.model_type
    config, left = own.from_dict(stated, return_unused_kwargs=True, **options)
    return _on_meta(config, dtype, _NO_CODE), left


def _own_config_class(stated: dict[str, Any]) -> Any:
    """Or None. Kimi K2, for one, has a type of its own, but names DeepSeek V3's class."""
    if stated.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[stated["model_type"]]
    named = (getattr(transformers, name, None) for name in stated.get("architectures") or ())
    return next(filter(None, (getattr(each, "config_class", None) for each in named)), None)


def _on_meta(config: Any, dtype: torch.dtype | None, code: Options) -> Any:
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.bfloat16
    if dtype not in DTYPES.values():
        raise ValueError(f"dtype={dtype} is not supported; pass one of {list(DTYPES)}")
    remote = getattr(config, "auto_map", {}) if code["trust_remote_code"] else {}
    for name in _AUTO_CLASSES:
        auto = getattr(transformers, name)
        if name in remote or type(config) in auto._model_mapping:
            given = code if name in remote else _NO_CODE
            with torch.device("meta"):
                return auto.from_config(config, dtype=dtype, **given)
    raise ValueError(
        f"transformers has no model of model_type={config.model_type!r} that generates text; "
        "pass the model of from_pretrained to shard"
    )
