"""The kernels of `torch.ops.tuner`. They choose a record as they run, so a graph holds no M or record.

On a GPU, `_linear`, `matmul` and `_pair` have only a native kernel, which hands unusual calls to the Python
one under another name. `linear` adds autocast and a gradient to `_linear`, and is traced as that. `make_fx`
gets `_traced_linear`, which keeps the gradient, since its graph may be differentiated later.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad

from tuner.errors import CudaError, InputError
from tuner.integrations.torch.marks import notice
from tuner.integrations.torch.native import Native, raise_original
from tuner.integrations.torch.router import ROUTERS
from tuner.integrations.torch.schemas import linear, matmul, plain_linear
from tuner.integrations.torch.unfused import unfused
from tuner.integrations.torch.workloads import Promises, check_operands, named_workload
from tuner.runtime.devices import has_driver
from tuner.runtime.native.build import operator_path
from tuner.runtime.torch_tensors import torch_dtype

_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(
    torch._C.DispatchKey.AutocastCUDA
)
_MODES = torch._C._TorchDispatchModeKey
_library = torch.library.Library("tuner", "FRAGMENT")


def call(operator: Any, *arguments: Any) -> Tensor:
    """Calls an operator, and restores the type of an error that has passed through its native kernel."""
    try:
        return operator._op(*arguments)
    except RuntimeError as error:
        raise_original(error)
        raise


def _linear_in_python(x: Tensor, weight: Tensor, bias: Tensor | None, db: str, *switches: bool) -> Tensor:
    _check_weight(weight)
    if recorder := ROUTERS.recorder.get():
        return recorder.linear(x, weight, bias, Promises(*switches)).contiguous()
    workload, tally = ROUTERS.router(db).choice(x, weight, bias, Promises(*switches))
    if workload:
        return call(matmul, x, weight.T, [] if bias is None else [bias], [], workload, db)
    tally.count += 1
    return torch.nn.functional.linear(x, weight, bias).contiguous()


def _matmul_in_python(
    a: Tensor, b: Tensor, extras: list[Tensor], numbers: list[float], workload: str, db: str
) -> Tensor:
    any_m, router = named_workload(workload), ROUTERS.router(db)
    result = _shaped_matmul(a, b, extras, numbers, workload, db)  # which also tells of a lack of memory
    if not (m := math.prod(a.shape[any_m.batch > 1 : -1])):
        return result
    gemm, shape = replace(any_m, m=m), result.shape
    del result
    check_operands(gemm, [a, b, *extras], numbers)
    reason = router.objection(gemm, a.device) or (ROUTERS.native.reason if ROUTERS.native else "no driver")
    router.left_to_pytorch(gemm, a.device, reason).count += 1
    if gemm.batch == 1:
        stack = [gemm.experts] if gemm.experts else []
        a, b = a.reshape(m, gemm.k), b.reshape(*stack, -1, gemm.part_sizes[0])
    with torch._C._DisableAutocast():
        return unfused(gemm, a, b, extras, numbers).view(shape)


def as_two_calls(multiply: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    """What `_pair` computes where it does not split the norm."""
    first = multiply(*arguments[:5], arguments[9])
    return first, multiply(first, *arguments[5:10])


def _pair_in_python(*arguments: Any) -> tuple[Tensor, Tensor]:
    return as_two_calls(functools.partial(call, matmul), *arguments)


def _as_kernel(function: Callable[..., Any], results: int, *, behind_native: bool) -> Callable[..., Any]:
    @torch._disable_dynamo  # unlike torch.compiler.disable, it imports the compiler only when called
    def kernel(*arguments: Any) -> Any:
        try:
            # The result may be a view of PyTorch's scratch, and autograd would forbid changing that in place.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return function(*arguments)
        except (Exception, KeyboardInterrupt) as error:
            if not (behind_native and ROUTERS.native):
                raise
            ROUTERS.native.fail(error)
            return (torch.empty(0),) * results if results > 1 else torch.empty(0)

    return kernel


def _negated(x: Tensor, weight: Tensor, bias: Tensor | None, db: str, *switches: bool) -> Tensor:
    """Copies views that only note that their memory is to be negated. Such a copy is no constant weight."""
    tensors = (each if each is None else each.resolve_neg() for each in (x, weight, bias))
    return plain_linear(*tensors, db, switches[0] and not weight.is_neg(), switches[1])


def _shaped(x: Tensor, weight: Tensor, bias: Tensor | None, db: str, *switches: bool) -> Tensor:
    _check_weight(weight)
    if type(x) is Tensor and ROUTERS.recorder.get():  # a model on the meta device, and no tracer
        return _linear_in_python(x, weight, bias, db, *switches)
    notice(db)
    torch._check(x.dim() > 0, lambda: "x must have a dimension")
    torch._check(
        x.shape[-1] == weight.shape[1],
        lambda: f"x is {tuple(x.shape)} and weight is {tuple(weight.shape)}: the inner sizes differ",
    )
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _shaped_matmul(
    a: Tensor, b: Tensor, extras: list[Tensor], numbers: list[float], workload: str, db: str
) -> Tensor:
    gemm = named_workload(workload)
    return a.new_empty((*a.shape[:-1], gemm.out_n), dtype=torch_dtype(gemm.out_dtype))


def _check_weight(weight: Tensor) -> None:
    if weight.dim() != 2:
        raise InputError(f"weight must have 2 dimensions, and has the shape {tuple(weight.shape)}")


def _without_gradient(*arguments: Any) -> Tensor:
    # A compiler also functionalises, and has taken the gradient by the time that its graph runs.
    if torch._C._get_dispatch_mode(_MODES.PROXY) and not torch._C._get_dispatch_mode(_MODES.FUNCTIONAL):
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.tuner._traced_linear(*arguments)
    return call(plain_linear, *arguments)


class _Differentiable(torch.autograd.Function):
    forward = staticmethod(_without_gradient)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, bias = inputs[:3]
        ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
        ctx.bias_shape = bias.shape if bias is not None and bias.requires_grad else None

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            None if weight is None else gradient @ weight.conj(),
            None if x is None else _as_rows(gradient).T @ _as_rows(x).conj(),
            None if ctx.bias_shape is None else gradient.sum_to_size(ctx.bias_shape),
            *(None, None, None),
        )


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


@torch._disable_dynamo
def _with_gradient(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    db: str = "",
    constant_b: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    if forward_ad._current_level >= 0:  # PyTorch would take the missing gradient for zero
        raise InputError("torch.ops.tuner.linear has no forward-mode gradient")
    arguments = x, weight, bias, db, constant_b, batch_invariant
    if torch.is_grad_enabled() and torch._C._any_requires_grad(x, weight, bias):
        return _Differentiable.apply(*arguments)
    return _without_gradient(*arguments)


def _as_linear(x: Tensor, weight: Tensor, bias: Tensor | None, db: str, *switches: bool) -> Tensor:
    return _with_gradient(x, weight, bias, db=db, **Promises(*switches)._asdict())


def autocast(
    x: Tensor, weight: Tensor, bias: Tensor | None, promises: Promises
) -> tuple[Tensor, Tensor, Tensor | None, Promises]:
    """Casts the arguments as autocast does for `torch.nn.functional.linear`."""
    device_type = x.device.type
    if not (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
        return x, weight, bias, promises
    dtype = torch.get_autocast_dtype(device_type)

    def needs_cast(tensor: Tensor) -> bool:
        is_other = tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point()
        return is_other and tensor.device.type == device_type

    if needs_cast(weight):
        promises = promises._replace(constant_b=False)  # the cast writes it just before our kernel starts
        if recorder := ROUTERS.recorder.get():
            recorder.note(weight)
        if device_type == "cuda":
            weight = torch.einsum("nk->nk", weight)  # a view of the cast that autocast keeps between calls
    x, weight, bias = (
        each.to(dtype) if each is not None and needs_cast(each) else each for each in (x, weight, bias)
    )
    return x, weight, bias, promises


def _with_autocast(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    db: str = "",
    constant_b: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    *tensors, promises = autocast(x, weight, bias, Promises(constant_b, batch_invariant))
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        return linear(*tensors, db=db, **promises._asdict())


def _when_compiled(mode: Any, operator: Any, types: Any, arguments: Any, options: Any) -> Tensor:
    """Traces `linear` as `_linear` in inference mode too, where its native kernel would keep it whole."""
    if mode.export:
        return mode.__torch_dispatch__(operator, types, arguments, options)
    with mode:
        return _with_gradient(*arguments, **options)


def _can_launch() -> bool:
    try:
        return bool(torch.version.cuda) and has_driver()
    except CudaError:  # each call names the old driver as its reason
        return False


_OPERATORS: list[tuple[str, Callable[..., Any], Callable[..., Any], int]] = [
    ("_linear", _linear_in_python, _shaped, 1),
    ("matmul", _matmul_in_python, _shaped_matmul, 1),
    ("_pair", _pair_in_python, functools.partial(as_two_calls, _shaped_matmul), 2),
]
for _name, _function, _fake, _results in _OPERATORS:
    for _own, _is_behind in ((_name, False), (_function.__name__, True)):
        _library.impl(
            _own, _as_kernel(_function, _results, behind_native=_is_behind), "CompositeExplicitAutograd"
        )
    torch.library.register_fake(f"tuner::{_name}", _fake, lib=_library)
_library.impl("_linear", _negated, "Negative")
_library.impl("_traced_linear", functools.partial(call, plain_linear), "CompositeExplicitAutograd")
torch.library.register_fake("tuner::_traced_linear", _shaped, lib=_library)
for _key in ("Autograd", "Negative"):
    _library.impl("_traced_linear", _as_linear, _key)
for _key in ("CompositeImplicitAutograd", "Autograd", "Negative"):
    _library.impl("linear", _with_gradient, _key)
for _key in ("AutocastCPU", "AutocastCUDA"):
    _library.impl("linear", _with_autocast, _key)
torch.library.register_torch_dispatch(linear, FunctionalTensorMode, _when_compiled, lib=_library)
if _can_launch():
    ROUTERS.native = Native(operator_path(), "CUDA", ROUTERS.route)
