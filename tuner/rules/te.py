"""A workload as a plain tensor expression, which is where every schedule starts."""

from tvm import IRModule, te, tirx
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
