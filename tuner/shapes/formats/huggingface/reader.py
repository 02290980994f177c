"""Turn a configuration into rows, which take their M from `--m`."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tuner.errors import InputError
from tuner.runtime.schemes import Scheme
from tuner.shapes.document import Document
from tuner.shapes.formats.huggingface import quantisation, vllm
from tuner.shapes.formats.huggingface.hub import needing_transformers, quantisation_file
from tuner.shapes.formats.huggingface.layers import (
    Contents,
    IndivisibleError,
    Layer,
    Part,
    blocks,
    merged,
    pieces,
    share,
)
from tuner.shapes.json_values import json_start, read_json
from tuner.shapes.rows import (
    BadRow,
    Format,
    Item,
    Notice,
    Options,
    Row,
    Unlisted,
    Unsupported,
    UnsupportedError,
)
from tuner.workload import Gemm
from tuner.workload.dtypes import canonical_dtype
from tuner.workload.steps import joined

Config = Mapping[str, Any]

_TEXT = "text_config"
_SIGNS = ('"hidden_size"', '"n_embd"', '"architectures"', '"transformers_version"', f'"{_TEXT}"')
_SIZE_KEYS = [re.compile(rf'"{size}"\s*:', re.IGNORECASE) for size in "mn"]  # of a row in a table
_MOST_NAMES = 4
_OWN_CODE = "the code that auto_map names is not read, so the layers are transformers' own"
_FLOAT32 = (
    "the checkpoint is float32: --dtype gives the type that you cast it to, or use --compute-dtype tf32"
)
_UNQUANTISED = f"to read them unquantised, delete {quantisation.KEY} in a copy of the file"
_EXPERTS = "each expert counts as a layer, and its M is only the tokens that are routed to it"
_GROUPED = (
    "no expert layer computes these experts, so they are grouped products, "
    "whose M is the tokens times the experts of each"
)


def _detect(head: Sequence[str]) -> bool:
    text = json_start(head)
    if not text.startswith("{") or all(size.search(text) for size in _SIZE_KEYS):
        return False
    return '"model_type"' in text or any(sign in text for sign in _SIGNS)


def _read(document: Document, options: Options) -> Iterator[Item]:
    if not isinstance(config := read_json(document), dict):
        raise BadRow(1, "a model's configuration must be a JSON object")
    if options.m is None:
        raise BadRow(1, "a model gives only N and K; give the tokens with --m, such as --m 1,16,2048")
    dtype = _dtype(document, config)
    is_float32 = dtype is not None and canonical_dtype(dtype) == "float32"
    with needing_transformers():
        from tuner.shapes.formats.huggingface import building, modules
    try:
        built = building.build(config)
    except building.ConfigError as error:
        named = (word for word in re.findall(r"\w+", str(error)) if word in config)
        raise BadRow(_line(document, *named, "model_type"), str(error)) from error
    if options.engine:
        if not (options.dtype or dtype):
            yield Notice(f"no dtype is given, so {vllm.DEFAULT_DTYPE} is assumed; --dtype sets it")
        dtype = canonical_dtype(options.dtype or (None if is_float32 else dtype) or vllm.DEFAULT_DTYPE)
    elif is_float32:
        yield Notice(_FLOAT32)
    yield from _Listing(document, options, config, modules.contents_of(built.model), dtype).items()
    if built.left_out:
        yield Unsupported(_line(document, _TEXT), f"all but the text model, because {built.left_out}")
    if not _setting(config, quantisation.KEY) and (file := quantisation_file(document.name)):
        yield Notice(
            f"the checkpoint is quantised, but {file} is not read, so these are its layers unquantised"
        )
    if _setting(config, "auto_map"):
        yield Notice(_OWN_CODE)
    yield from map(Notice, built.remarks)


class _Listing:
    """The rows of a model's layers, and what the user hears about the rest of its weights."""

    def __init__(
        self, document: Document, options: Options, config: Config, model: Contents, dtype: str | None
    ) -> None:
        self._line = functools.partial(_line, document)
        self._options, self._model, self._dtype = options, model, dtype
        self._gpus = options.tensor_parallel or 1
        settings = config.get(quantisation.KEY) or _setting(config, quantisation.KEY)
        of_experts = _setting(config, quantisation.EXPERT_KEY)
        self._quantisation = (
            quantisation.Quantisation(settings, model, dtype, of_experts) if settings else None
        )
        # The weights that are left out, by name, under each cause and the line that is unsupported, if any.
        self._left_out: dict[tuple[str, int | None], Counter[str]] = {}

    def items(self) -> Iterator[Item]:
        options, line = self._options, self._line("model_type")
        for block in blocks(self._model.layers):
            if experts := [each for each in block if each.part is Part.EXPERT]:
                yield from self._experts(experts, line)
            for layer in self._arranged([*self._typed([each for each in block if each not in experts])]):
                most_m = vllm.MAX_SEQUENCES if options.engine and layer.part is Part.HEAD else None
                for place, values in enumerate(self._columns(layer)):
                    yield Row(line, values, layer.count, most_m, is_spare=place > 0)
                if layer.part is Part.HEAD and not options.engine and self._is_rounded(layer):
                    yield Notice(
                        f"vocab_size is rounded up to a multiple of {self._gpus}; engines may pad more"
                    )
        yield Unlisted(self._unlisted_share())
        for name, weights in self._model.others.items():
            if "expert" in name and not options.engine:
                self._leave_out(name, weights, "how these experts are stored is not known", line)
            else:
                self._leave_out(name, weights, "they are not plain linear layers of the model's type")
        for (cause, at), by_name in self._left_out.items():
            named = self._named(by_name)
            yield Unsupported(at, f"{named}: {cause}") if at else Notice(f"left out {named}: {cause}")
        if options.engine and self._model.class_name not in vllm.FUSED_CLASSES:
            yield Notice(
                f"how vLLM merges and fuses {self._model.class_name} is not known, so these are plain "
                "products of the usual layers; a server with TUNER_MISSES=next.csv lists what it lacks"
            )
        if options.fused is None and not options.engine:
            yield Notice("projections are merged only as in transformers; --fused and --separate change that")

    def _experts(self, block: Sequence[Layer], line: int) -> Iterator[Item]:
        """One expert layer if that can be, else grouped products, else a dense layer for each expert."""
        typed = list(self._typed(block))
        if len(typed) == len(block) and (gemm := self._expert_layer(typed)):
            given = {name: value for name, value in gemm.options().items() if name != "dtype"}
            yield Row(line, self._plain_columns(gemm.n, gemm.k, gemm.b_layout) | given)
            return
        for layer in self._arranged(typed):
            if self._options.engine:
                self._leave_out(layer.name, layer.weights * self._gpus, vllm.OWN_EXPERTS)
            elif layer.is_grouped and not layer.types:
                values = self._plain_columns(layer.n, layer.k, layer.b_layout)
                yield from (Row(line, values | {"experts": layer.count}), Notice(_GROUPED))
            else:
                yield from (Row(line, values, layer.count) for values in self._columns(layer))
                yield Notice(_EXPERTS)

    def _expert_layer(self, products: Sequence[Layer]) -> Gemm | None:
        """One GPU's share of the layer, if a workload computes all of it."""
        whole, scheme = products[0].whole, self._scheme(products[0])
        if whole is None or whole.width % self._gpus or products[0].types != products[-1].types:
            return None
        if scheme and (scheme.refusal or scheme.act_order):
            return None
        part = whole.in_vllm(self._gpus, scheme)
        if self._options.engine:
            return part.workload(scheme, constant_b=True)
        return whole._replace(width=part.width).workload(scheme)

    def _unlisted_share(self) -> float:
        """Of the weights of linear layers and experts, once the layers are listed."""
        tasks = sum(each.weights for each in self._model.layers if each.part is Part.TASK)
        experts = sum(weights for name, weights in self._model.others.items() if "expert" in name)
        unlisted = sum(by_name.total() for by_name in self._left_out.values()) - tasks + experts
        return unlisted / max(sum(each.weights for each in self._model.layers) - tasks + experts, 1)

    def _typed(self, block: Sequence[Layer]) -> Iterator[Layer]:
        """The layers that are listed, with the types that quantisation gives them."""
        for layer in block:
            if layer.part is Part.TASK:
                self._leave_out(layer.name, layer.weights, "the model's head depends on its task")
                continue
            try:
                typed = replace(layer, types=self._quantisation.columns(layer) if self._quantisation else {})
            except UnsupportedError as error:
                at = self._line(quantisation.KEY)
                self._leave_out(layer.name, layer.weights, f"{error}; {_UNQUANTISED}", at)
                continue
            if self._options.engine and (
                cause := vllm.why_not_routed(typed, self._scheme(typed), self._gpus)
            ):
                self._leave_out(layer.name, layer.weights, cause)
            else:
                yield vllm.as_built(typed, self._model.class_name) if self._options.engine else typed

    def _scheme(self, layer: Layer) -> Scheme | None:
        return self._quantisation.scheme if self._quantisation and layer.types else None

    def _arranged(self, block: Sequence[Layer]) -> list[Layer]:
        """One GPU's share of the block, merged or split as the user asks."""
        fused, shares = True if self._options.engine else self._options.fused, []
        for layer in block:
            try:
                own = [share(piece, self._gpus) for piece in pieces(layer, block)]
            except UnsupportedError as error:
                if (
                    isinstance(error, IndivisibleError)
                    and layer.part is Part.TEXT
                    and "expert" not in layer.name
                ):
                    raise BadRow(self._line("model_type"), f"{error} of {layer.name}") from error
                self._leave_out(layer.name, layer.weights, str(error), self._line("model_type"))
            else:
                stays_merged = len(own) > 1 and fused is not False
                shares += [replace(layer, n=sum(each.n for each in own))] if stays_merged else own
        return merged(shares) if fused else shares

    def _is_rounded(self, head: Layer) -> bool:
        return any(each.n % self._gpus for each in self._model.layers if each.name == head.name)

    def _plain_columns(self, n: int, k: int, b_layout: str) -> dict[str, Any]:
        spelt = {"dtype": self._dtype} if self._dtype else {}  # so that the user hears what is open
        return {"n": n, "k": k, "a_layout": "mk", "b_layout": b_layout} | spelt

    def _columns(self, layer: Layer) -> Iterator[dict[str, Any]]:
        values = self._plain_columns(layer.n, layer.k, layer.b_layout)
        if self._options.engine:
            calls = vllm.workloads(
                layer, self._scheme(layer), self._model.class_name, str(self._dtype), self._gpus
            )
            yield from (values | steps for steps in calls)
        else:
            epilogue = joined(layer.types.get("epilogue"), "bias" * layer.has_bias)
            yield values | dict(layer.types) | ({"epilogue": epilogue} if epilogue else {})

    def _leave_out(self, name: str, weights: int, cause: str, line: int | None = None) -> None:
        words = [word for word in name.split(".") if not word.isdigit() and word not in ("model", "weight")]
        self._left_out.setdefault((cause, line), Counter())[".".join(words[-2:])] += weights

    def _named(self, by_name: Counter[str]) -> str:
        """The largest names, and the share that all have of the model."""
        names = ", ".join(name for name, _ in by_name.most_common(_MOST_NAMES))
        more = f" and {len(by_name) - _MOST_NAMES} more" * (len(by_name) > _MOST_NAMES)
        fraction = by_name.total() / self._model.weights
        return f"{names}{more} ({f'{fraction:.1%}' if fraction >= 0.001 else 'under 0.1%'} of the weights)"


def _dtype(document: Document, config: Config) -> str | None:
    key = "dtype" if _setting(config, "dtype") else "torch_dtype"
    try:
        if spelling := _setting(config, key):
            canonical_dtype(spelling, key)
    except InputError as error:
        raise BadRow(_line(document, key), str(error)) from error
    return spelling


def _setting(config: Config, key: str) -> Any:
    """The text model's value for the key, or else the whole model's."""
    places = [config[_TEXT], config] if isinstance(config.get(_TEXT), dict) else [config]
    return next((each[key] for each in places if each.get(key)), None)


def _line(document: Document, *keys: str) -> int:
    """The line of the first of the keys that the file has."""
    lines = (at for key in keys for at, line in enumerate(document.head, 1) if json.dumps(key) in line)
    return next(lines, 1)


FORMAT = Format("huggingface", "a Hugging Face configuration", _detect, _read, describes_a_model=True)
