"""Makes the shuffles that add up slices of K wait for the whole warp."""

from tvm import IRModule, ir, tirx
from tvm.ir.transform import PassContext
from tvm_ffi import structural_map

_ALL_LANES = 0xFFFFFFFF


@tirx.transform.prim_func_pass(opt_level=0)
def shuffle_whole_warps(function: tirx.PrimFunc, _module: IRModule, _context: PassContext) -> tirx.PrimFunc:
    """TVM shuffles among the lanes that happen to be active, and after a branch that need not be all."""
    active_lanes = ir.Op.get("tirx.tvm_warp_activemask")

    def on_call(call: ir.Call) -> tirx.Expr:
        return tirx.const(_ALL_LANES, "uint32") if call.op.same_as(active_lanes) else call

    return function.with_body(structural_map(function.body, (ir.Call, on_call)))
