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
    ptx("mbarrier.arrive.shared::cluster.b64", in_block(barrier, lane % blocks), pred=lane < blocks)


def publish_mbarriers(blocks: int) -> None:
    """Every thread calls this once the barriers are initialised, and before any is used."""
    ptx("fence.mbarrier_init.release.cluster")
    if blocks > 1:
        cluster_barrier()
    else:
        T.evaluate(T.cuda.cta_sync())


def cluster_barrier() -> None:
    """Every warp of the cluster must both arrive and wait.

    Relaxed, because mbarriers have a fence of their own, and a release would drain global stores too.
    """
    ptx("barrier.cluster.arrive.relaxed.aligned")
    ptx("barrier.cluster.wait.aligned")


def in_block(address: Value, rank: Value) -> Value:
    """The same place in the shared memory of another block of the cluster."""
    (remote,) = registers("remote", 1, "uint32")
    ptx("mapa.shared::cluster.u32", remote, address, u32(rank))
    return remote


def send(row: Wgmma, target: Value, values: list[Value], barrier: Value) -> None:
    """Stores four accumulators in a block of the cluster, and counts their bytes on that block's barrier."""
    c_type, constraint = _C_TYPES[row.accumulator]
    text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
    inputs = ", ".join(f'"{constraint}"({name})' for name in "xyzw")
    parameters = ["uint32_t target", "uint32_t barrier", *(f"{c_type} {name}" for name in "xyzw")]
    statement = f'asm volatile("{text}" :: "r"(target), "r"(barrier), {inputs} : "memory");'
    inline_ptx(f"send_{c_type}", parameters, statement, target, barrier, *values)


def await_sent(barrier: Value) -> None:
    """Waits for a barrier's first phase, and sees what other blocks have sent."""
    attempt = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], 0"
    text = f"{{ .reg .pred p; AGAIN: {attempt}; @!p bra AGAIN; }}"
    inline_ptx(
        "await_sent", ["uint32_t barrier"], f'asm volatile("{text}" :: "r"(barrier) : "memory");', barrier
    )


def await_predecessor() -> None:
    """Comes before any access to global memory, and lets the next kernel start setting up.

    Without the launch attribute it passes at once, so one binary serves both ways.
    """
    ptx("griddepcontrol.wait")
    ptx("griddepcontrol.launch_dependents")


def load_global(row: Wgmma, target: Value, address: Value) -> None:
    c_type, constraint = _C_TYPES[row.accumulator]
    statement = (
        f'asm volatile("ld.global.b32 %0, [%1];" : "={constraint}"(target) : "l"(address) : "memory");'
    )
    inline_ptx(f"load_{c_type}", [f"{c_type}& target", "int64_t address"], statement, target, address)


def store_global(address: Value, words: list[Value], word_bytes: int, condition: Value) -> None:
    """One or two unsigned words, where `condition` holds."""
    bits, names = 8 * word_bytes, [f"word{index}" for index in range(len(words))]
    store = f"st.global.b{bits} [%0], %2" if len(words) == 1 else f"st.global.v2.b{bits} [%0], {{%2, %3}}"
    inputs = ", ".join(f'"{"h" if bits == 16 else "r"}"({name})' for name in names)
    text = f"{{ .reg .pred p; setp.ne.b32 p, %1, 0; @p {store}; }}"
    statement = f'asm volatile("{text}" :: "l"(address), "r"(condition), {inputs} : "memory");'
    parameters = ["int64_t address", "int condition", *(f"uint{bits}_t {name}" for name in names)]
    inline_ptx(f"store_{len(words)}x{bits}", parameters, statement, address, condition, *words)
