"""A workload as a plain tensor expression, which is where every schedule starts."""

from tvm import IRModule, ir, te, tirx
from tvm.s_tir import SBlock, Schedule
from tvm.s_tir.schedule import SBlockRV

from tuner.errors import InputError
from tuner.workload import Gemm

_MATMUL_AXES = [tirx.IterVar.DataPar, tirx.IterVar.DataPar, tirx.IterVar.CommReduce]


def matmul_module(gemm: Gemm, *, any_m: bool = False) -> IRModule:
    """`main(a, b, c)`, not yet scheduled. With `any_m`, the rows are the variable `m`."""
    m, n, k = (tirx.const(size, "int64") for size in (gemm.m, gemm.n, gemm.k))
    if any_m:
        m = tirx.Var("m", "int64")
    b_is_kn = gemm.b_layout == "kn"
    a = te.placeholder((m, k), gemm.dtype, "a")
    b = te.placeholder((k, n) if b_is_kn else (n, k), gemm.b_dtype, "b")
    depth = te.reduce_axis((tirx.const(0, "int64"), k), "k")

    def dot(i: tirx.Var, j: tirx.Var) -> tirx.Reduce:
        left, right = a[i, depth], b[depth, j] if b_is_kn else b[j, depth]
        return te.sum(left.astype(gemm.compute_dtype) * right.astype(gemm.compute_dtype), axis=depth)

    if gemm.out_dtype == gemm.compute_dtype:
        c = te.compute((m, n), dot, "c")
    else:
        product = te.compute((m, n), dot, "product")
        c = te.compute((m, n), lambda i, j: product[i, j].astype(gemm.out_dtype), "c")
    return IRModule({"main": te.create_prim_func([a, b, c])})


def is_matmul(block: SBlock) -> bool:
    return [axis.iter_type for axis in block.iter_vars] == _MATMUL_AXES and len(block.reads) == 2


def find_matmul(sch: Schedule) -> SBlockRV:
    """The block that multiplies, in a function that is not yet tiled."""
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        if is_matmul(sch.get(block)):
            return block
    raise InputError("the function holds no matrix product")


def workload_of(sch: Schedule) -> Gemm:
    """What a function computes, if it is a product of fixed sizes with at most a cast after it."""
    product = find_matmul(sch)
    block = sch.get(product)
    others = [sch.get(other) for other in sch.get_child_blocks(sch.get_sblock("root"))]
    others = [other for other in others if not other.same_as(block)]
    if len(others) > 1 or not all(_is_cast_of(other, block.writes[0].source) for other in others):
        raise InputError("the function must hold a matrix product and at most a cast of its result")
    sizes = [axis.dom.extent for axis in block.iter_vars]
    if not all(isinstance(size, tirx.IntImm) for size in sizes):
        raise InputError("the product's sizes must be fixed")
    a, b = block.reads
    m, n, k = map(int, sizes)
    depth = block.iter_vars[-1].var
    return Gemm(
        m,
        n,
        k,
        str(a.source.dtype),
        b_dtype=str(b.source.dtype),
        compute_dtype=str(block.writes[0].source.dtype),
        a_layout="km" if a.region[0].min.same_as(depth) else "mk",
        b_layout="kn" if b.region[0].min.same_as(depth) else "nk",
        out_dtype=str([block, *others][-1].writes[0].source.dtype),
    )


def _is_cast_of(block: SBlock, product: tirx.Buffer) -> bool:
    store = block.body
    if not (isinstance(store, tirx.BufferStore) and isinstance(store.value, tirx.Cast)):
        return False
    load = store.value.value
    return (
        isinstance(load, ir.TensorLoad)
        and load.source.same_as(product)
        and all(read.same_as(written) for read, written in zip(load.indices, store.indices, strict=False))
    )
