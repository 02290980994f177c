"""Parse once the calls that differ only in their sizes."""

import functools
import re
from collections.abc import Callable, Sequence
from operator import itemgetter

from tuner.errors import InputError
from tuner.shapes.formats.products import Matrix, Product, UnsupportedError
from tuner.shapes.rows import Notice

Read = Callable[[str], Product | Notice]

_MARK = 10**40  # no size is near it
_LONGEST_KEPT = 2048
_new = tuple.__new__  # several times as quick as `_replace`


def resizing(read: Read, sizes: re.Pattern[str], compared: re.Pattern[str] | None = None) -> Read:
    """A quicker `read` with the same results. `sizes` has two groups: a size's name, and its plain digits.

    `read` is shown the call with a mark for each size, and its product shows where each went. So it may only
    copy these sizes, or compare them if `compared` finds them however they are written.
    A call that it refuses is read as it is.
    """

    @functools.lru_cache(maxsize=2048)
    def form_of(words: tuple[str, ...], places: Sequence[int]) -> _Form | None:
        marked = (f"{words[2 * at]}{words[2 * at + 1]}{_MARK + place}" for at, place in enumerate(places))
        call = "".join(marked) + words[-1]
        if compared and len(compared.findall(call)) != len(places):
            return None
        try:
            product = read(call)
        except (InputError, UnsupportedError):
            return None
        return _Form(product, max(places, default=-1) + 1) if isinstance(product, Product) else None

    def read_quickly(call: str) -> Product | Notice:
        if len(call) > _LONGEST_KEPT:
            return read(call)
        words = sizes.split(call)
        digits = words[2::3]
        del words[2::3]
        places: Sequence[int] = range(len(digits))
        if compared:  # the marks keep the order of the sizes
            ascending = sorted(set(digits), key=int)
            places, digits = tuple(map(ascending.index, digits)), ascending
        form = form_of(tuple(words), places)
        return read(call) if form is None else form.filled(list(map(int, digits)))

    return read_quickly


class _Form:
    """A product with marks for some of its sizes."""

    def __init__(self, product: Product, marks: int) -> None:
        self._product = product
        self._given: list[int | None] = [product.m, product.n, product.k, product.calls]
        for matrix in (product.a, product.b, product.out):
            self._given += matrix.pitch, matrix.batch_stride
        places = {_MARK + at: at for at in range(marks)}
        self._pick = itemgetter(*(places.get(size or 0, marks + at) for at, size in enumerate(self._given)))

    def filled(self, numbers: list[int]) -> Product:
        m, n, k, calls, lda, stride_a, ldb, stride_b, ldd, stride_d = self._pick(numbers + self._given)
        like = self._product
        a, b, out = like.a, like.b, like.out
        a = _new(Matrix, (a.dtype, a.row_major, lda, stride_a, a.has_scale, a.has_scale_vector))
        b = _new(Matrix, (b.dtype, b.row_major, ldb, stride_b, b.has_scale, b.has_scale_vector))
        out = _new(Matrix, (out.dtype, out.row_major, ldd, stride_d, out.has_scale, out.has_scale_vector))
        return _new(Product, (m, n, k, a, b, out, *like[6:-2], calls, like.remarks))
