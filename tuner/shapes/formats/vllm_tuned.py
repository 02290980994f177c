"""vLLM's and SGLang's tuned configurations of Triton kernels. The name has N and K, and each key is an M.

For experts, the name has their number as E and their width as N, and each key is a number of tokens.
"""

import re
from collections.abc import Iterator
from pathlib import PurePath
from urllib.parse import unquote

from tuner.errors import InputError
from tuner.shapes import expert_layers as layers
from tuner.shapes.document import Document, Head
from tuner.shapes.json_values import json_start, read_json
from tuner.shapes.rows import BadRow, Format, Item, Notice, Options, Row, Unsupported
from tuner.shapes.sizes import parse_whole, quoted
from tuner.workload.scaling import BLOCK

_SIGN = re.compile(
    r'\{\s*+("triton_version"[^,]*+,\s*+)?"[0-9]++"\s*+:\s*+\{[^{}]*?"(BLOCK_SIZE_[MNK]|tile_m)"'
)
_FIELD = re.compile(r"(?<![A-Za-z0-9])([ENK]|dtype|block_shape)=(\[[^]]*\]|\w+)")
_READ = ("fp8_w8a8", f"[{BLOCK},{BLOCK}]")
_COLUMNS = {"dtype": "float8_e4m3fn", "a_layout": "mk", "b_layout": "nk", "block_scales": True}
_LIKELY = (("out_dtype", "bfloat16"),)
_INCOMPLETE = "experts whose file lacks two sizes: give the model's hidden size as --chain, and its --top-k"
_NAMELESS = (
    "only the file's name holds N, K and the type, so keep the name that vLLM gave it, such as "
    "N=1536,K=512,device_name=GPU,dtype=fp8_w8a8,block_shape=[128,128].json; "
    "a file for another kernel than a GEMM holds no shape list"
)


def _read(document: Document, options: Options) -> Iterator[Item]:
    if not isinstance(configurations := read_json(document), dict):
        raise BadRow(1, "tuned configurations must be a JSON object with a key for each M")
    keys = [key for key in configurations if key != "triton_version"]
    named = dict(_FIELD.findall(unquote(PurePath(document.name).name)))
    kind = named.get("dtype", ""), named.get("block_shape", "").replace(" ", "")
    has_experts = "E" in named
    if not ({"N"} if has_experts else {"N", "K", "dtype"}) <= named.keys():
        raise BadRow(1, _NAMELESS)
    if kind != _READ and (any(kind) or not has_experts):
        yield Unsupported(1, f"the type {quoted(' in blocks of '.join(filter(None, kind)))}", len(keys))
        return
    if has_experts and not (options.chain and options.top_k):
        yield Unsupported(1, _INCOMPLETE, len(keys))
        return
    yield Notice("each M is one at which vLLM tunes, and no number of calls is read")
    try:
        n, other = (parse_whole(name, named[name]) for name in ("NE" if has_experts else "NK"))
        sizes = [parse_whole("each key, as an M,", key) for key in keys]
    except InputError as error:
        raise BadRow(1, str(error)) from error
    if not has_experts:
        yield from (Row(1, {"m": m, "n": n, "k": other, **_COLUMNS}, likely=_LIKELY) for m in sizes)
        return
    yield Notice(f"the file does not say how the experts are gated, so {layers.USUAL_GATE} is assumed")
    values = {"experts": other, "b_layout": "nk", **layers.sizes_of(options.chain or 0, n, layers.USUAL_GATE)}
    values = layers.with_weights(values, layers.BLOCK_FP8) if any(kind) else values
    yield from (Row(1, {"m": m, **values}, likely=layers.USUAL_ACTIVATIONS) for m in sizes)


def _detect(head: Head) -> bool:
    return bool(_SIGN.match(json_start(head)))


FORMAT = Format("vllm-tuned", "vLLM's tuned configurations", _detect, _read)
