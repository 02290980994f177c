"""Declares the operators in `torch.ops.tuner`. `op` and `marks` give them their kernels.

Saved programs hold the schemas, which may therefore only gain arguments that have defaults.
"""

import torch

_LINEAR = "(Tensor x, Tensor weight, Tensor? bias, str db, bool constant_b, bool batch_invariant) -> Tensor"
# `workload` is the key of a `Gemm` at M = 1. `extras` and `numbers` are its own, in its order.
_MATMUL = "(Tensor a, Tensor b, Tensor[] extras, float[] numbers, str workload, str db) -> Tensor"
# Two calls of `matmul`, of which the second normalises the first's result. Between each two `edges` of M,
# `started` and `finished` split that norm instead. `norm` has the places of its tensors among `next_extras`.
_PAIR = (
    "(Tensor a, Tensor b, Tensor[] extras, float[] numbers, str workload, "
    "Tensor next_b, Tensor[] next_extras, float[] next_numbers, str next_workload, str db, "
    "str started, str finished, int[] norm, int[] edges) -> (Tensor, Tensor)"
)
_SCHEMAS = (
    'linear(Tensor x, Tensor weight, Tensor? bias=None, *, str db="", bool constant_b=False, '
    "bool batch_invariant=False) -> Tensor",
    f"_linear{_LINEAR}",
    f"_linear_in_python{_LINEAR}",
    f"_traced_linear{_LINEAR}",
    f"matmul{_MATMUL}",
    f"_matmul_in_python{_MATMUL}",
    f"_pair{_PAIR}",
    f"_pair_in_python{_PAIR}",
    "mark(Tensor[] constants, str db, bool batch_invariant) -> ()",
)
_library = torch.library.Library("tuner", "FRAGMENT")
for _schema in _SCHEMAS:
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
linear, plain_linear = torch.ops.tuner.linear.default, torch.ops.tuner._linear.default
matmul, pair = torch.ops.tuner.matmul.default, torch.ops.tuner._pair.default
mark = torch.fx.node.has_side_effect(torch.ops.tuner.mark.default)
