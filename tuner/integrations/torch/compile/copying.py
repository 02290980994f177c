"""Decides at which M it pays to merge projections that must then be copied."""

from collections.abc import Collection, Iterator, Sequence

from torch.fx import Node

from tuner.integrations.torch.compile.forms import Form, forms_of
from tuner.integrations.torch.compile.nodes import hint, value
from tuner.integrations.torch.compile.products import Product
from tuner.workload.columns import MAX_SIZE

_LAUNCH_BYTES = 4 << 20  # about what a GPU moves in the time that one more product takes to start


def worthwhile_forms(product: Product, others: Sequence[Product], sums: Collection[Node]) -> Iterator[Form]:
    """Those of `forms_of` whose copies pay at the traced M."""
    m = hint(product.m) or 1
    return (form for form in forms_of(product, others, sums) if m in worth_copying(form))


def worth_copying(form: Form) -> range:
    """The M at which a form's copies cost less than leaving those projections out of it.

    Each would then be launched and read A again, and a norm's result would be written and read.
    """
    copied = [value(each) for each in form.copied]
    passes = min(len(copied), len(form.ends) - 1) + 2 * form.gemm.is_normalised
    saved = passes * form.gemm.k * value(form.a).itemsize
    excess = sum(2 * int(each.shape[-1]) * each.itemsize for each in copied) - saved
    return range(1, (_LAUNCH_BYTES // (excess * form.gemm.batch) if excess > 0 else MAX_SIZE) + 1)
