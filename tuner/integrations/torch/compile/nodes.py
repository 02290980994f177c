"""Questions about the nodes of Inductor's graph. None of them adds a guard on a symbolic size."""

import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
CAST = "convert_element_type"
_RESHAPES = ("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze", "alias", "clone")
_CUTS = ("slice", "select")
# These address their first argument's memory, or Inductor may run them in place.
_ADDRESSES_MEMORY = re.compile(r"stride|resize|scatter|index_put|^copy|^set_")


def value(node: Node) -> Any:
    """The fake tensor or the symbol that a node gives."""
    return node.meta.get("val")


def hint(m: Any) -> int | None:
    """The M of the call that is being compiled, unless it depends on data."""
    return m if isinstance(m, int) else m.node.hint


def name_of(node: object) -> str:
    """The name of the operator of PyTorch's own that a node calls, or nothing."""
    if isinstance(node, Node) and isinstance(node.target, torch._ops.OpOverload):
        return node.target.overloadpacket.__name__ if node.target.namespace in ("aten", "prims") else ""
    return ""


def source(node: Node) -> Any:
    return node.args[0]


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of sizes are known to be equal."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(x == y) for x, y in pairs)


def keeps_rows(node: Node) -> bool:
    """Whether it only regroups the rows of its argument. A cut may, such as the last of a single token."""
    if name_of(node) not in (*_RESHAPES, *_CUTS):
        return False
    after, before = value(node), value(source(node))
    if name_of(node) in _CUTS and not same([after.numel()], [before.numel()]):
        return False
    return after.dtype == before.dtype and same(after.shape[-1:], before.shape[-1:])


def rows_of(node: Node) -> Node:
    """The first node that has this one's rows."""
    return rows_of(source(node)) if keeps_rows(node) else node


def users_of_rows(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from users_of_rows(user) if keeps_rows(user) else [user]


def narrowest(node: Node) -> Node:
    """A node's values before they were widened to float32."""
    is_widened = name_of(node) == CAST and value(node).dtype == torch.float32
    return narrowest(source(node)) if is_widened and value(source(node)).dtype in FLOATS else node


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(source(node))
    return name_of(node) == "_unsafe_view" or bool(name_of(node) and node.target.is_view)


def base_of(node: Node) -> Node:
    """The node whose memory this one views."""
    return base_of(source(node)) if is_view(node) else node


def may_be_strided(node: Node) -> bool:
    """Whether all its users would read it right, and in place, if its rows lay further apart.

    An output of the graph keeps its strides, and so does an argument of anyone else's kernel.
    """
    for user in node.users:
        if _ADDRESSES_MEMORY.search(name_of(user)) and source(user) is node:
            return False
        if not (may_be_strided(user) if is_view(user) else name_of(user)):
            return False
    return True
