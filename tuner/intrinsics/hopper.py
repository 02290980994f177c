"""Emits wgmma, TMA and mbarrier instructions. Shared memory is addressed in bytes, with 32 bits."""

from tvm.tirx.script import builder as T

from tuner.intrinsics import tma
from tuner.intrinsics.emit import Value, inline_ptx, ptx, registers, u32
from tuner.intrinsics.wgmma import Wgmma

_C_TYPES = {"float32": ("float", "f"), "int32": ("int", "r")}


def wgmma(
    row: Wgmma, accumulators: list[Value], a: Value, b: Value, *, accumulate: Value, transpose_b: bool
) -> None:
    """`a` and `b` are descriptors. Spelt here because TVM's table ends the integer form at 224 columns."""
    count = len(accumulators)
    c_type, constraint = _C_TYPES[row.accumulator]
    spelling = row.spelling(2 * count)
    scales_and_transposes = f", 1, 1, 0, {int(transpose_b)}" if row.transposes else ""
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; {spelling} "
        f"{{{', '.join(f'%{index}' for index in range(count))}}}, "
        f"%{count}, %{count + 1}, p{scales_and_transposes}; }}"
    )
    outputs = ", ".join(f'"+{constraint}"(d{index})' for index in range(count))
    inline_ptx(
        f"{spelling.replace('.', '_')}_{int(transpose_b)}",
        [*(f"{c_type}& d{index}" for index in range(count)), "uint64_t a", "uint64_t b", "int accumulate"],
        f'asm volatile("{text}" : {outputs} : "l"(a), "l"(b), "r"(accumulate) : "memory");',
        *accumulators,
        a,
        b,
        accumulate,
    )


def pin(row: Wgmma, accumulators: list[Value]) -> None:
    """Keeps the compiler from moving later reads of the accumulators above the wait for the product."""
    c_type, constraint = _C_TYPES[row.accumulator]
    statement = f'asm volatile("" : "+{constraint}"(value) :: "memory");'
    for accumulator in accumulators:
        inline_ptx(f"pin_{c_type}", [f"{c_type}& value"], statement, accumulator)


def tma_load(
    target: Value, tensor_map: Value, column: Value, row: Value, barrier: Value, blocks: int
) -> None:
    """Copies a box to the same place in the first `blocks` blocks of the cluster, or to this one alone."""
    if blocks > 1:
        ptx(tma.LOAD_MULTICAST, target, tensor_map, column, row, barrier, T.uint16(2**blocks - 1))
    else:
        ptx(tma.LOAD, target, tensor_map, column, row, barrier)


def tma_store(tensor_map: Value, column: Value, row: Value, source: Value) -> None:
    ptx(tma.STORE, tensor_map, column, row, source)
    ptx("cp.async.bulk.commit_group")


def wait_for_store_reads(still_pending: int) -> None:
    ptx("cp.async.bulk.wait_group.read", still_pending)


def mbarrier_init(barrier: Value, arrivals: int) -> None:
    ptx("mbarrier.init.shared.b64", barrier, u32(arrivals))


def mbarrier_expect(barrier: Value, byte_count: int) -> None:
    ptx("mbarrier.arrive.expect_tx.shared.b64", barrier, u32(byte_count))


def mbarrier_wait(barrier: Value, phase: Value) -> None:
    T.evaluate(T.cuda.mbarrier_wait(barrier, phase))


def mbarrier_arrive_everywhere(barrier: Value, lane: Value, blocks: int) -> None:
    """One arrival from this warp on the barrier in each block of the cluster."""
    if blocks == 1:
        ptx("mbarrier.arrive.shared.b64", barrier, u32(1), pred=lane < 1)
        return
    (remote,) = registers("remote", 1, "uint32")
    ptx("mapa.shared::cluster.u32", remote, barrier, u32(lane % blocks))
    ptx("mbarrier.arrive.shared::cluster.b64", remote, pred=lane < blocks)


def publish_mbarriers(blocks: int) -> None:
    """Every thread calls this once the barriers are initialised, and before any is used."""
    ptx("fence.mbarrier_init.release.cluster")
    if blocks > 1:
        # Relaxed, because the fence above orders the barriers and a full release drains global stores too.
        ptx("barrier.cluster.arrive.relaxed.aligned")
        ptx("barrier.cluster.wait.aligned")
    else:
        T.evaluate(T.cuda.cta_sync())
