"""Build a configuration's model with transformers, on the `meta` device, where weights take no memory."""

import contextlib
import itertools
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from huggingface_hub import constants as hub
from torch.utils.hooks import RemovableHandle
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tuner.requirements import pip_install
from tuner.shapes.limits import MAX_LABELS, MAX_LAYERS, MAX_MODULES
from tuner.shapes.sizes import quoted

Config = Mapping[str, Any]

TEXT = "text_config"
DTYPE = torch.bfloat16  # stands for the model's type, whatever that is

_TEXT_TYPE = re.compile(r"ForCausalLM|LMHeadModel|ForConditionalGeneration")
_CAUSAL_CLASSES = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
_LIMITS = {  # by a pattern for the key
    r"(n|num)_\w*(layers?|blocks)|(en|de)coder_layers|depths?|attention_types": MAX_LAYERS,
    r"(n|num)_\w*experts": MAX_MODULES,
    r"num_labels": MAX_LABELS,
}
# Keys that name code to fetch, or types and quantisation, which are applied to the layers afterwards.
_UNUSED = re.compile(r"auto_map|_?(attn|experts)_implementation\w*|(torch_)?dtype|quantization_config")
_RECORD = "record a run of the model with tuner.torch.recording"


class ConfigError(Exception):
    """A configuration from which no model can be built. The message names the key at fault, if known."""


class Built(NamedTuple):
    model: Any
    remarks: list[str]
    left_out: str = ""  # why only the text model was built


def build(config: Config) -> Built:
    """The whole model, or failing that the text model within it."""
    _check_sizes(config)
    classes, text = config.get("architectures"), None
    names = [str(each) for each in classes] if isinstance(classes, list) else []
    with _quiet_and_offline():
        try:
            whole = _parsed(config)
            text = getattr(whole, TEXT, None)
            return _built(whole, names, config.get(TEXT) or config)
        except ConfigError as error:
            if isinstance(given := config.get(TEXT) or {}, dict) and "model_type" in given:
                text = text or _parsed(given)
            if not isinstance(text, transformers.PreTrainedConfig):
                raise
            return _built(text, names, given)._replace(left_out=str(error))


def _parsed(config: Config) -> Any:
    name = config.get("model_type")
    if name is None:
        raise ConfigError(f"there is no model_type; add it, or {_RECORD}")
    if (known := str(name).lower()) not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"transformers {transformers.__version__} does not know the model_type {quoted(str(name))}; "
            f"{_RECORD}, or upgrade with: {pip_install(['-U', 'transformers'])}"
        )
    with _naming_failure(known):
        return transformers.CONFIG_MAPPING[known].from_dict(_cleaned(config) | {"model_type": known})


def _built(parsed: Any, names: list[str], given: Config) -> Built:
    with _naming_failure(parsed.model_type):
        remarks = list(_defaults_taken(given, parsed.get_text_config()))
        try:
            return Built(_model(parsed, names), remarks)
        except TypeError:
            remarks += _fill_null_heads(parsed.get_text_config())
        except KeyError:
            with _without_rotary_embeddings(_class_of(parsed, names)):
                return Built(_model(parsed, names), remarks)
        except AssertionError:
            if getattr(parsed, "is_decoder", True) or not any(name in _CAUSAL_CLASSES for name in names):
                raise
            parsed.is_decoder = True  # as any causal model is, though its type may serve encoders too
        return Built(_model(parsed, names), remarks)


@contextlib.contextmanager
def _naming_failure(model_type: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's code may raise anything
        text = str(error).partition("Exception raised from")[0]  # PyTorch's stack of C++ calls follows
        cause = " ".join(text.split()) or type(error).__name__
        cause = f"it finds no {cause}" if isinstance(error, KeyError) else cause
        raise ConfigError(f"transformers cannot build this {quoted(model_type)} model: {cause}") from error


def _model(config: Any, names: list[str]) -> Any:
    with torch.device("meta"), _limiting_modules():
        model = _class_of(config, names)._from_config(config, dtype=DTYPE, attn_implementation="eager")
        is_text_of_another = config.model_type.endswith("_text") and not model.can_generate()
        if is_text_of_another and (not names or any(map(_TEXT_TYPE.search, names))):
            # Only the class of the whole model has the head.
            model.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=DTYPE)
    return model


@contextlib.contextmanager
def _without_rotary_embeddings(model_class: type) -> Iterator[None]:
    """They hold no weights, so a kind of them that is unknown or not given need not stop the reading."""
    with contextlib.ExitStack() as patches:
        for name in [*vars(source := sys.modules[model_class.__module__])]:
            if name.endswith("RotaryEmbedding"):
                patches.enter_context(mock.patch.object(source, name, torch.nn.Identity))
        yield


def _limiting_modules() -> RemovableHandle:
    """Returns a context in which building stops at the limit of modules."""
    numbers = itertools.count(1)

    def count(*_: object) -> None:
        if next(numbers) > MAX_MODULES:
            raise ValueError(f"it has more than {MAX_MODULES:,} modules, which is the limit")

    return torch.nn.modules.module.register_module_module_registration_hook(count)


def _class_of(config: Any, names: list[str]) -> Any:
    """The class that the file names, if transformers has it for this type. Else the type's usual one."""
    for name in names:
        named = getattr(transformers, name, None) if name.isidentifier() else None
        if getattr(named, "config_class", None) is type(config):
            return named
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not any(
        getattr(config, key, False) for key in ("is_decoder", "is_encoder_decoder")
    )
    generating = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    generates = any(map(_TEXT_TYPE.search, names)) if names else not is_encoder
    for mapping in (*(generating if generates else ()), transformers.MODEL_MAPPING, *generating):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise ValueError("architectures names none of its classes")


def _fill_null_heads(config: Any) -> Iterator[str]:
    """Gives nulls the meaning that transformers documents for them, which a few of its models forget."""
    heads = config.num_attention_heads
    for key, value in (("head_dim", config.hidden_size // heads), ("num_key_value_heads", heads)):
        if getattr(config, key, value) is None:
            setattr(config, key, value)
            yield f"there is no {key}, so {value} is assumed"


def _defaults_taken(given: Config, text: Any) -> Iterator[str]:
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"):
        own = text.attribute_map.get(key, key)
        if key not in given and own not in given and (value := vars(text).get(own)):
            yield f"there is no {own}, so the model's default of {value} is assumed"


def _check_sizes(config: Config) -> None:
    """Refuses a model that is too deep to build soon, or that transformers builds although it cannot run."""
    for key, (pattern, limit) in itertools.product(config, _LIMITS.items()):
        if re.fullmatch(pattern, key) and (total := _total(config[key])) > limit:
            raise ConfigError(f"{key} is {total:,}, and the limit is {limit:,}")
    numbers = {key: value for key, value in config.items() if isinstance(value, int)}
    for key, value in numbers.items():
        if key == "num_hidden_layers" and value < 0:
            raise ConfigError(f"{key} cannot be {value}")
        if key in ("hidden_size", "num_attention_heads", "num_key_value_heads") and value < 1:
            raise ConfigError(f"{key} must be at least 1, not {value}")
    if (heads := numbers.get("num_attention_heads", 0)) % (groups := numbers.get("num_key_value_heads", 1)):
        raise ConfigError(f"num_key_value_heads of {groups} does not divide {heads} heads")
    for value in config.values():
        if isinstance(value, dict):
            _check_sizes(value)


def _total(value: object) -> int:
    """The sum of a value's whole numbers, such as the depths of a model's stages."""
    if isinstance(value, list):
        return sum(map(_total, value))
    return abs(value) if isinstance(value, int) else 0


def _cleaned(config: Config) -> dict[str, Any]:
    """A copy without the unused keys, at any depth."""
    kept = ((key, value) for key, value in config.items() if not _UNUSED.fullmatch(key))
    return {key: _cleaned(value) if isinstance(value, dict) else value for key, value in kept}


@contextlib.contextmanager
def _quiet_and_offline() -> Iterator[None]:
    """Some models fetch kernels or a backbone as they are built, and many warn about how they would run."""
    was_offline, verbosity = hub.HF_HUB_OFFLINE, transformers.logging.get_verbosity()
    hub.HF_HUB_OFFLINE = True
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        hub.HF_HUB_OFFLINE = was_offline
        transformers.logging.set_verbosity(verbosity)
