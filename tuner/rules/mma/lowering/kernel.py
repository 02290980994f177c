"""Assembles the kernel that multiplies: its grid, its memory, its ring, and the way out for its results."""

from tvm import IRModule, ir, tirx
from tvm.ir.transform import PassContext
from tvm.sym import Analyzer
from tvm_ffi import structural_map

from tuner.intrinsics import mma_calls
from tuner.intrinsics.mma_tensorize import PIPELINE_CHECK
from tuner.rules.mma import marks
from tuner.rules.mma.lowering import raster, tree
from tuner.rules.mma.lowering.memory import Memory
from tuner.rules.mma.lowering.ring import Ring
from tuner.rules.mma.marks import Role

_THREAD_EXTENT = "thread_extent"


@tirx.transform.prim_func_pass(opt_level=0)
def lower_product_kernel(function: tirx.PrimFunc, _module: IRModule, _context: PassContext) -> tirx.PrimFunc:
    def lowered(statement: tirx.Stmt) -> tirx.Stmt:
        return _lower(statement) if tree.loops_with(statement, Role.K_TILES) else statement

    body = function.body
    statements = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    return function.with_body(tirx.stmt_seq(*map(lowered, statements)))


def _lower(kernel: tirx.Stmt) -> tirx.Stmt:
    axes, body, analyzer = {}, kernel, Analyzer()
    while isinstance(body, tirx.AttrStmt) and body.attr_key == _THREAD_EXTENT:
        axes[str(body.node.thread_tag)] = body.node
        analyzer.bind(body.node.var, ir.Range(body.value))
        body = body.body
    (main_loop,) = tree.loops_with(body, Role.K_TILES)
    memory = Memory(body, main_loop, axes["threadIdx.y"], analyzer)

    statements = memory.declarations()
    for statement in body.seq:
        if statement.same_as(main_loop):
            statements += Ring(main_loop, memory, analyzer).statements()
        else:
            rewrites = [(tirx.For, _fence_drain), (tirx.Evaluate, _drop_pipeline_check)]
            statements.append(memory.place(structural_map(statement, rewrites)))

    rows, columns = axes.pop("blockIdx.y"), axes.pop("blockIdx.x")
    body = _number_tiles(tirx.stmt_seq(*statements), rows, columns, main_loop)
    for axis in reversed(axes.values()):
        body = _launched(axis, body)
    return body


def _fence_drain(loop: tirx.For) -> tirx.Stmt:
    """A warp reads back only what it staged itself, and then stages more in the same place."""
    if not tree.has_role(loop, Role.DRAIN):
        return loop
    return tirx.stmt_seq(mma_calls.sync_warp(), loop, mma_calls.sync_warp())


def _drop_pipeline_check(statement: tirx.Evaluate) -> tirx.Stmt:
    is_check = isinstance(statement.value, ir.Call) and statement.value.op.same_as(ir.Op.get(PIPELINE_CHECK))
    return tirx.Evaluate(0) if is_check else statement


def _number_tiles(
    body: tirx.Stmt, rows: tirx.IterVar, columns: tirx.IterVar, main_loop: tirx.For
) -> tirx.Stmt:
    """All tiles go along the grid's x, the only dimension that is not limited to 65535."""
    fetch_a, _ = tree.loops_with(main_loop, Role.FETCH)
    (store,), (load,) = tree.collect(fetch_a, tirx.BufferStore), tree.collect(fetch_a, ir.TensorLoad)
    row_tiles = raster.count_row_tiles(load.source.shape[0], tree.matrix_shape(store.buffer)[0])
    column_tiles = int(columns.dom.extent)
    block = tirx.IterVar(
        ir.Range(row_tiles * column_tiles), tirx.Var("block", "int32"), tirx.IterVar.ThreadIndex, "blockIdx.x"
    )
    position = raster.tile_of(block.var, row_tiles, column_tiles, int(main_loop.annotations[marks.GROUP_M]))
    row, column = tree.Scalar("tile_row"), tree.Scalar("tile_column")
    body = tree.substitute(body, {rows.var: row.value, columns.var: column.value})
    return _launched(block, tirx.stmt_seq(*row.declare(position[0]), *column.declare(position[1]), body))


def _launched(axis: tirx.IterVar, body: tirx.Stmt) -> tirx.Stmt:
    return tirx.AttrStmt(axis, _THREAD_EXTENT, axis.dom.extent, body)
