"""Our pass inside Inductor. This file has all that depends on where and how Inductor runs it."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import pgo
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config, pattern_matcher
from torch._inductor.codegen import common
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from tuner.integrations.torch import schemas
from tuner.integrations.torch.compile import state
from tuner.integrations.torch.compile.choosing import Chooser, where_to_split
from tuner.integrations.torch.compile.pairing import join_pairs
from tuner.integrations.torch.compile.products import is_backward, linear_arguments, products_of
from tuner.integrations.torch.compile.rewriting import rewrite
from tuner.integrations.torch.compile.sums import unstored_sums, without_sums
from tuner.integrations.torch.unfused import unfused
from tuner.integrations.torch.workloads import named_workload
from tuner.version import __version__
from tuner.workload.columns import MAX_SPLIT_NORM_M

_PACKAGE = Path(__file__).parents[3]
_MAX_EPSILON = 1e-4
_MAY_RESTORE = "tuner_may_restore"
_RESTORING = pattern_matcher.PatternMatcherPass()


class Pass(CustomGraphModulePass):
    """A device's own pass, which Inductor runs after the user's, and which no setting of theirs replaces.

    It changes only the graphs in which `apply` has left its operators.
    """

    def __init__(self, earlier: CustomGraphModulePass | None) -> None:
        self._earlier = earlier
        self.usual_m: tuple[int, ...] | None = None  # set for vLLM, which drops all guards

    def __call__(self, module: GraphModule) -> None:
        if self._earlier:
            self._earlier(module)
        graph = module.graph
        if any(node.target in (schemas.plain_linear, schemas.matmul, schemas.mark) for node in graph.nodes):
            state.digests()  # `uuid` is not asked while the caches are off
            may_guard = self.usual_m is None and not V.aot_compilation and not is_backward(graph)
            sums = unstored_sums(graph) if self.usual_m is None else {}  # `--for vllm` stores every sum
            products = products_of(graph)
            for each in products:  # the calls that `rewrite` puts in their place lack this
                each.node.meta[_MAY_RESTORE] = each.has_pytorchs_kernel and bool(state.router_of(each.db))
            rewrite(graph, Chooser(products, sums, may_guard, self.usual_m or ()), sums)
            if not config.cpp_wrapper:  # a package has C++ for `matmul` alone
                join_pairs(graph, where_to_split)
            _restore(module)

    def uuid(self) -> Any:
        earlier = self._earlier.uuid() if self._earlier else None
        return __version__, _source_digest(), state.digests(), self.usual_m, earlier


def install(db: str) -> None:
    """Installs the pass for a graph that names this database, and is still being traced."""
    _fix_epsilons()
    for device in ("cpu", "cuda"):
        installed(db, device)


def installed(db: str, device_type: str) -> Pass:
    """The pass for a kind of device, whose key from now on covers this database."""
    state.TRACED.add(db)
    common.init_backend_registration()
    if not isinstance(found := common.custom_backend_passes.get(device_type), Pass):
        found = common.custom_backend_passes[device_type] = Pass(found)
    return found


def _fix_epsilons() -> None:
    """Makes constants of tiny floats. Under `dynamic=True` a norm's would become a tensor on the host."""
    shapes = torch._guards.active_fake_mode().shape_env
    for symbol, hint in list(shapes.backed_var_to_val.items()) if shapes else ():
        if hint.is_Float and 0 < hint <= _MAX_EPSILON:
            shapes.evaluate_expr(symbol, hint=float(hint))


@functools.cache
def _source_digest() -> str:
    files = [*Path(__file__).parents[1].rglob("*.py"), *(_PACKAGE / "workload").glob("*.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def _restore(module: GraphModule) -> None:
    """Gives the layers that are left to PyTorch, and to the patterns that could not see them before."""
    if _RESTORING.apply(module.graph) and config.pattern_matcher:
        for patterns in (*joint_graph.pass_patterns, post_grad.pass_patterns[2]):  # padding, and the bias
            patterns.apply(module.graph)
    post_grad.view_to_reshape(module)
    pattern_matcher.stable_topological_sort(module.graph)


def _may_restore(node: Node) -> bool:
    """Whether PyTorch may stand in for a call of `tuner::_linear`."""
    _, _, _, db, promises = linear_arguments(node)
    return not promises.batch_invariant and state.router_of(db) is not None


@pattern_matcher.register_graph_pattern(
    pattern_matcher.CallFunctionVarArgs(schemas.plain_linear),
    extra_check=lambda match: _may_restore(match.output_node()),
    pass_dict=_RESTORING,
)
def _as_pytorchs(match: pattern_matcher.Match, *arguments: Any, **options: Any) -> None:
    match.output_node().meta.pop("eager_input_vals", None)
    match.replace_by_example(_linear, list(filter(None, linear_arguments(match.output_node())[:3])))


@pattern_matcher.register_graph_pattern(
    pattern_matcher.CallFunctionVarArgs(schemas.matmul),
    extra_check=lambda match: match.output_node().meta.get(_MAY_RESTORE, False),
    pass_dict=_RESTORING,
)
def _as_grouped_products(match: pattern_matcher.Match, *arguments: Any, **options: Any) -> None:
    """Replaces an expert layer that is not served."""
    a, b, extras, _, key, _ = match.output_node().args
    match.output_node().meta.pop("eager_input_vals", None)
    match.replace_by_example(
        lambda a, b, *extras: unfused(named_workload(key), a, b, extras, []), [a, b, *extras]
    )


def _linear(*arguments: Any, **options: Any) -> Tensor:
    return torch.nn.functional.linear(*arguments[:3]).contiguous()


def without_code(
    module: GraphModule, inputs: Sequence[Any], matmul: Callable[..., Tensor], pair: Callable[..., Any]
) -> Any:
    """Compiles Dynamo's graph as far as our pass. The most fused forms go to `matmul` and `pair`."""

    def run_matmul(*arguments: Any) -> Tensor:
        return matmul(*arguments)

    def run_pair(*arguments: Any) -> Any:
        return pair(*arguments)

    def finish(module: GraphModule, inputs: Sequence[Any]) -> Any:
        graph = module.graph
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            if any(each.batch > 1 for each in products_of(graph)):
                with config.patch(joint_graph_constant_folding=False):  # which drops all work on `meta`
                    joint_graph.joint_graph_passes(module)  # attention that is written out becomes one kernel
            post_grad.view_to_reshape(module)
            post_grad.remove_noop_ops(graph)
            post_grad.remove_assert_ops(graph)
            graph.eliminate_dead_code()
            sums = unstored_sums(graph)
            rewrite(graph, lambda forms: without_sums(forms, sums)[0], sums)
            join_pairs(graph, lambda *_: [range(1, MAX_SPLIT_NORM_M + 1)])
        stand_ins = {schemas.matmul: run_matmul, schemas.pair: run_pair, schemas.plain_linear: _linear}
        for node in graph.nodes:
            node.target = stand_ins.get(node.target, node.target)
        module.recompile()
        return make_boxed_func(module.forward)

    options = {"decompositions": select_decomp_table(), "keep_inference_input_mutations": True}
    return aot_autograd(fw_compiler=finish, **options)(module, inputs)


def forget(code: CodeType) -> None:
    """Drops a function's graphs and the sizes that it has seen, which would make later ones symbolic."""
    torch._dynamo.reset_code(code)
    pgo.get_code_state().pop(pgo.CodeId.make(code), None)
