"""The order in which blocks take the output's tiles."""

from tvm import tirx

from tuner.intrinsics.mma import Index


def count_row_tiles(m: tirx.Expr, tile_m: int) -> tirx.Expr:
    """Adding before dividing would overflow for the largest M."""
    return tirx.truncdiv(m - 1, tile_m) + 1


def tile_of(block: tirx.Expr, row_tiles: tirx.Expr, column_tiles: int, group_m: int) -> tuple[Index, Index]:
    """(row, column). Blocks go down `group_m` rows before they move right; the last group may be short."""
    if group_m == 1 or column_tiles == 1:
        return block // column_tiles, block % column_tiles
    first_row = block // (group_m * column_tiles) * group_m
    in_group = block % (group_m * column_tiles)
    height = tirx.min(row_tiles - first_row, group_m)
    return first_row + tirx.truncmod(in_group, height), tirx.truncdiv(in_group, height)
