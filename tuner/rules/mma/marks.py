"""The loop annotations through which the tiling tells the lowering what each loop is for."""

from enum import StrEnum

ROLE = "mma_role"
# On the loop over K's tiles:
STAGES = "mma_stages"
GROUP_M = "mma_group_m"
B_SPLITS_BYTES = "mma_b_splits_bytes"


class Role(StrEnum):
    K_TILES = "k_tiles"
    FETCH = "fetch"  # one thread's copies of an operand's tile, from global to shared memory
    COPY = "copy"  # the elements that one of them moves
    K_STEPS = "k_steps"
    LOAD = "load"  # an operand's fragments for one step, from shared memory to registers
    MULTIPLY = "multiply"
    DRAIN = "drain"  # a warp's staged results, to global memory
