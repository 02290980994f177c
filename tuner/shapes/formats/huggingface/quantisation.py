"""The types and scales that a `quantization_config` gives to a model's linear layers."""

import fnmatch
import functools
import re
from collections.abc import Callable
from typing import Any

from tuner.errors import InputError
from tuner.runtime.schemes import Scheme, Settings, scheme_of
from tuner.shapes.formats.huggingface.layers import Contents, Layer, Part, Role
from tuner.shapes.rows import UnsupportedError
from tuner.shapes.sizes import quoted

KEY = "quantization_config"
EXPERT_KEY = "expert_dtype"  # beside it. With this, a float8 model has routed experts of another type

_STORED = "store_dtype"  # says the same within it
_EXCEPTIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_CHOSEN = "modules_in_block_to_quantize"
# What a checkpoint may spare under another name than transformers has, and is no layer of the decoder.
_BESIDE_THE_DECODER = re.compile(
    r"embed|norm|vis(ion|ual)|audio|projector|router|gate\W*$|mtp|lm_head|bias|A_log|conv"
)


class Quantisation:
    """Which layers of a model whose type is `dtype` are quantised, and how."""

    def __init__(self, settings: object, model: Contents, dtype: str | None, expert_dtype: object) -> None:
        self._settings, self._dtype, self._expert_dtype = settings, dtype, expert_dtype
        self._exceptions = _exceptions(settings) if isinstance(settings, dict) else []
        self._spared: set[str] = set()
        # Exceptions that may mean a layer which is called otherwise here, each with the module that has it.
        self._unmatched: dict[str, str] = {}
        names = {each.name: _dotted(each.name) for each in model.layers}
        modules = {name[: at + 1] for name in names.values() for at in range(len(name)) if name[at] == "."}
        for exception in self._exceptions:
            matches = _matcher(exception)
            self._spared.update(found := [name for name, dotted in names.items() if matches(name, dotted)])
            if not found and not _BESIDE_THE_DECODER.search(exception):
                self._unmatched[exception] = _module_of(exception, modules)

    def columns(self, layer: Layer) -> dict[str, Any]:
        """The columns that quantisation changes.

        Raises `UnsupportedError` where no `Gemm` can state them, or where they are not understood.
        """
        if not isinstance(self._settings, dict):
            raise UnsupportedError(f"{KEY} is not an object")
        if not self._covers(layer, self._settings):
            return {}
        for key, dtype in ((EXPERT_KEY, self._expert_dtype), (_STORED, self._settings.get(_STORED))):
            if layer.part is Part.EXPERT and dtype not in (None, "fp8"):
                raise UnsupportedError(f"their {key} is {quoted(str(dtype))}")
        if self.scheme.refusal and self._dtype is None:
            raise UnsupportedError("their output has no type, so add dtype to the file")
        return self.scheme.columns(self._dtype or "")

    @functools.cached_property
    def scheme(self) -> Scheme:
        try:
            return scheme_of(self._settings)
        except InputError as error:
            raise UnsupportedError(f"their {error}") from error

    def _covers(self, layer: Layer, settings: Settings) -> bool:
        is_router = layer.role is Role.WHOLE and "proj" not in layer.name.rpartition(".")[2]
        if layer.name in self._spared or is_router:
            return False
        if layer.part is Part.HEAD:
            is_default = settings.get("quant_method") == "compressed-tensors"
            is_spared = any("lm_head" in name for name in self._exceptions)
            return bool(settings.get("lm_head", is_default)) and not is_spared
        if layer.part is Part.TOWER:  # tools differ on these, and only the checkpoint tells
            raise UnsupportedError("the file does not say whether they are quantised")
        dotted = _dotted(layer.name)
        near = (name for name, module in self._unmatched.items() if dotted.startswith(module))
        doubts = [name for name in near if "expert" in layer.name or "expert" not in name]
        if doubts or settings.get(_CHOSEN):
            cause = doubts[0] if doubts else _CHOSEN
            raise UnsupportedError(f"their quantisation differs, as {quoted(cause)} says")
        return True


def _exceptions(settings: Settings) -> list[str]:
    """The names and patterns of the spared layers. In GPTQ's `dynamic`, such a pattern follows `-:`."""
    lists, dynamic = map(settings.get, _EXCEPTIONS), settings.get("dynamic")
    patterns = [each for each in dynamic if each.startswith("-:")] if isinstance(dynamic, dict) else []
    named = [str(name) for names in lists if isinstance(names, list) for name in names]
    return named + [f"re{each[1:]}" for each in patterns]


def _dotted(name: str) -> str:
    """A name between dots, and without `model`, which checkpoints and transformers put in other places."""
    return f".{'.'.join(word for word in name.split('.') if word not in ('model', ''))}."


def _module_of(exception: str, modules: set[str]) -> str:
    """The innermost of the dotted modules within which an exception lies.

    A layer's number is never renamed, so one that the model lacks, such as a draft layer's, leads nowhere.
    """
    module = "."
    for word in _dotted(exception).removesuffix("*.").strip(".").split("."):
        if (inner := f"{module}{word}.") not in modules:
            return inner if word.isdigit() and f"{module}0." in modules else module
        module = inner
    return module


def _matcher(exception: str) -> Callable[[str, str], object]:
    """Tells whether a layer, given by its name and its dotted name, is or lies within the exception."""
    if exception.startswith("re:"):
        try:
            pattern = re.compile(exception[3:])
        except re.error:
            return lambda *_: False
        return lambda name, _: pattern.match(name)
    part = _dotted(exception)
    if "*" in part:
        return lambda _, dotted: fnmatch.fnmatchcase(dotted, f"*{part.removesuffix('*.')}*")
    return lambda _, dotted: part in dotted
