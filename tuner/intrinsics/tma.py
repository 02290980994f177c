"""The limits and the shared-memory layout of Hopper's tensor copy engine."""

ALIGNMENT_BYTES = 16  # of a matrix's address and of its pitch
MAX_BOX = 256
MAX_SWIZZLE_BYTES = 128
SHARED_ALIGNMENT_BYTES = 1024  # the period of the widest swizzle

LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
LOAD_MULTICAST = LOAD + ".multicast::cluster"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"


def swizzled(row: int, byte: int, width: int) -> int:
    """Where `byte` of `row` lies in a box whose rows, and whose swizzle, are `width` bytes."""
    return row * width + (byte ^ (row // (MAX_SWIZZLE_BYTES // width) % (width // 16) * 16))
