"""Emits wgmma, and the barriers that order it. Shared memory is addressed in bytes, with 32 bits."""

from tvm.tirx.script import builder as T

from tuner.intrinsics.emit import Value, asm, ptx, registers, u32
from tuner.intrinsics.inline import places
from tuner.intrinsics.wgmma import Wgmma


def wgmma(
    row: Wgmma,
    accumulators: list[Value],
    a: Value | list[Value],
    b: Value,
    accumulate: Value,
    transposed: tuple[bool, bool],
) -> None:
    """Emits one product. `b` is a descriptor, and `a` is one or a fragment of four registers.

    It is spelt here because TVM's table ends the integer form at 224 columns.
    """
    count, is_fragment = len(accumulators), isinstance(a, list)
    left = a if isinstance(a, list) else [a]
    sums, a_places, b_place = places(0, count), places(count, len(left)), places(count + len(left), 1)
    options = [1, 1] * (row.accumulator == "float32") + [*transposed[is_fragment:]] * row.transposes
    operands = [f"{{{sums}}}", f"{{{a_places}}}" if is_fragment else a_places, b_place, "p"]
    operands += (f"{option:d}" for option in options)
    text = f"{row.spelling((4 if row.sums_halves else 2) * count)} {', '.join(operands)};"
    constraints = f"+{row.constraint} " * count + ("r r r r l" if is_fragment else "l l")
    asm(text, constraints, *accumulators, *left, b, condition=accumulate)


def pin(row: Wgmma, accumulators: list[Value]) -> None:
    """Keeps the compiler from moving later reads of the accumulators above the wait for the product."""
    asm("", f"+{row.constraint} " * len(accumulators), *accumulators)


def fence_async_proxy() -> None:
    """Comes between ordinary writes to shared memory and reads by wgmma or the copy engine."""
    ptx("fence.proxy.async.shared::cta")


def mbarrier_init(barrier: Value, arrivals: int) -> None:
    ptx("mbarrier.init.shared.b64", barrier, u32(arrivals))


def mbarrier_expect(barrier: Value, byte_count: int) -> None:
    ptx("mbarrier.arrive.expect_tx.shared.b64", barrier, u32(byte_count))


def mbarrier_wait(barrier: Value, phase: Value) -> None:
    T.evaluate(T.cuda.mbarrier_wait(barrier, phase))


def mbarrier_arrive_everywhere(barrier: Value, lane: Value, blocks: int) -> None:
    """Arrives once for this warp on the barrier in each block of the cluster."""
    if blocks == 1:
        ptx("mbarrier.arrive.shared.b64", barrier, u32(1), pred=lane < 1)
        return
    ptx("mbarrier.arrive.shared::cluster.b64", in_block(barrier, lane % blocks), pred=lane < blocks)


def publish_mbarriers(blocks: int) -> None:
    """Makes initialised barriers visible. Every thread calls this before any of them is used."""
    ptx("fence.mbarrier_init.release.cluster")
    if blocks > 1:
        cluster_arrive()
        cluster_wait()
    else:
        T.evaluate(T.cuda.cta_sync())


def cluster_arrive() -> None:
    """Arrives on the cluster's barrier, where every warp must both arrive and wait.

    It is relaxed, because mbarriers have a fence of their own, and a release would drain global stores too.
    """
    ptx("barrier.cluster.arrive.relaxed.aligned")


def cluster_wait() -> None:
    ptx("barrier.cluster.wait.aligned")


def warps_meet(barrier: Value, warps: int) -> None:
    """Synchronises warps at a named barrier, which a lone warp does not need."""
    if warps == 1:
        T.evaluate(T.cuda.warp_sync())
    else:
        ptx("bar.sync", u32(barrier), u32(32 * warps))


def await_predecessor() -> None:
    """Waits for the kernel before. It passes at once without dependent launch, so one binary serves both."""
    ptx("griddepcontrol.wait")


def release_successor() -> None:
    """Lets the stream's next kernel start setting up. One thread speaks for its block."""
    ptx("griddepcontrol.launch_dependents")


def in_block(address: Value, rank: Value) -> Value:
    """Returns the same place in the shared memory of another block of the cluster."""
    (remote,) = registers("remote", 1, "uint32")
    ptx("mapa.shared::cluster.u32", remote, address, u32(rank))
    return remote
