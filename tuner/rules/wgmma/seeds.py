"""Where a search starts: the tilings that fit the GPU's waves, with sensible other decisions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from tuner.hardware import Gpu, usable_multiprocessors
from tuner.hardware.architectures import KIB
from tuner.intrinsics import wgmma
from tuner.plan import Schedule, ceil_div
from tuner.rules.groups import tallest_group, tile_rows
from tuner.rules.layer_products import LayerProduct, gathers
from tuner.rules.wgmma.decisions import Decisions, Load, Store
from tuner.rules.wgmma.demands import keeps_to_a_part
from tuner.rules.wgmma.layout import Layout
from tuner.rules.wgmma.legality import MULTICASTS, may_multicast, roles
from tuner.rules.wgmma.operand import instruction_of
from tuner.rules.wgmma.space import (
    FULL_ROWS,
    LEAST_SLICE_STEPS,
    MOST_FOLDED_ROWS,
    STAGES,
    TILE_ROWS,
    streams_from_memory,
    up_to_cover,
)
from tuner.workload import Gemm, byte_width

ROUND_WIDTHS = (8, 16, 32, 64, 128, 192, 256)
FITTED_WIDTHS = 4  # for each height and cluster
DIVISIONS, LARGE_CLUSTER_DIVISIONS = 20, 7  # of each kind of cluster and split
ROUND_TILE_MARGIN = 1.25
PRODUCTS_PER_LOAD = 48  # about what a multiprocessor does while one element arrives
MOST_ACCUMULATORS = 256 * 192
WIDEST_COLUMNS = (200, 208)  # beside 256 rows, for which only plain products have the registers
WAVE_ROWS = 2048  # a wave of tiles is then close to square, which keeps its inputs smallest
LEAST_STAGES, FEW_STAGES, MOST_STAGES = 4, 6, 16
IDLE_SHARE_TO_STREAM = 0.1
MOST_EARLY_READ_COLUMNS = 32  # a wider tile's products hide its reads
FEW_ROWS, STAGGER_OF_FEW_ROWS, STAGGER_OF_MORE = 32, 4, 2


def seeds(gemm: Gemm, gpu: Gpu) -> Iterator[Schedule]:
    source = _Seeds(gemm, gpu)
    return (d.schedule for d in (source.all() if gemm.chain is None else source.fused()))


class _Seeds:
    def __init__(self, gemm: Gemm, gpu: Gpu) -> None:
        self._gemm, self._gpu, self._choices = gemm, gpu, Decisions.choices(gemm, gpu)
        self._streams_from_memory, self._tallest = streams_from_memory(gemm, gpu), tallest_group(gemm)

    def all(self) -> Iterator[Decisions]:
        choices = self._choices
        load_pairs = dict.fromkeys(
            tuple(load if load in choices[name] else choices[name][0] for name in ("load_a", "load_b"))
            for load in Load
        )
        for division, tile_k, (load_a, load_b) in itertools.product(
            self._promising_divisions(), choices["tile_k"], load_pairs
        ):
            loaded = division.but(tile_k=tile_k, load_a=load_a, load_b=load_b)
            if may_multicast(self._gemm, loaded):
                folds = choices["fold_norm"] if loaded.tile_m <= MOST_FOLDED_ROWS else (0,)
                for staffed, fold in itertools.product(self._staffed(loaded), folds):
                    yield self._completed(staffed.but(fold_norm=fold))

    def fused(self) -> Iterator[Decisions]:
        """Yields a fused chain's seeds. Their tiles cover the middle, so few choices are left."""
        choices, tile_n = self._choices, ceil_div(self._gemm.width, 16) * 16
        if tile_n > wgmma.MAX_COLUMNS:
            return
        loads = (Load.TMA if Load.TMA in choices[name] else Load.REPACKED for name in ("load_a", "load_b"))
        plain = Decisions(0, tile_n, 0, 2, load_a=next(loads), load_b=next(loads), fused=1)
        for rows, tile_k, cluster_m, residents in itertools.product(
            up_to_cover(FULL_ROWS, self._gemm.m), choices["tile_k"], choices["cluster_m"], (1, 2)
        ):
            tile = plain.but(tile_m=rows, tile_k=tile_k, cluster_m=cluster_m, residents=residents)
            yield from (
                self._completed(tile.but(consumers=count)) for count, turns in roles(rows) if not turns
            )

    def _staffed(self, d: Decisions) -> Iterator[Decisions]:
        """Yields it with each number of consumers, and each way to hide the epilogues of several tiles."""
        takes_several = self._waves(d) > 1 and not d.stream_k
        for consumers, ping_pong in roles(d.rows):
            if takes_several or not ping_pong:
                yield d.but(consumers=consumers, ping_pong=ping_pong)
            may_defer = Store.TMA in self._choices["store"] and not d.mirror
            if takes_several and not ping_pong and consumers > 1 and may_defer:
                yield d.but(consumers=consumers, defer_store=1)

    def _promising_divisions(self) -> Iterator[Decisions]:
        """The best few of each kind. Completing and ranking all would take seconds."""
        kinds: defaultdict[tuple[int, ...], list[Decisions]] = defaultdict(list)
        for d in self._divisions():
            kinds[d.cluster_m, d.cluster_n, d.cluster_k, d.split_k > 1, d.mirror].append(d)
        for divisions in kinds.values():
            ranked = sorted(divisions, key=self._rough_cost)
            yield from self._widest(ranked[0])
            for d in self._leading(ranked):
                yield d
                may_stream = d.slices == 1 and not self._gemm.experts
                if may_stream and self._idle_share(d) > IDLE_SHARE_TO_STREAM and self._waves(d) > 1:
                    yield d.but(stream_k=1)

    def _leading(self, ranked: list[Decisions]) -> list[Decisions]:
        """Round tiles that come close stay in, since smaller ones leave registers for a better epilogue."""
        count = LARGE_CLUSTER_DIVISIONS if ranked[0].sharers > 2 else DIVISIONS
        limit = ROUND_TILE_MARGIN * self._rough_cost(ranked[0])
        round_tiles = (d for d in ranked[count:] if d.rows in FULL_ROWS and d.columns in FULL_ROWS)
        return [*ranked[:count], *itertools.takewhile(lambda d: self._rough_cost(d) <= limit, round_tiles)]

    def _widest(self, best: Decisions) -> Iterator[Decisions]:
        """Yields the widest tiles that beat the best. They displace none, since they are often illegal."""
        if best.slices > 1 or best.mirror:
            return
        for swap, columns in itertools.product(self._choices["swap"], WIDEST_COLUMNS):
            tile_m, tile_n = (columns, FULL_ROWS[-1]) if swap else (FULL_ROWS[-1], columns)
            d = best.but(swap=swap, tile_m=tile_m, tile_n=tile_n)
            if self._rough_cost(d) <= self._rough_cost(best):
                yield d

    def _rough_cost(self, d: Decisions) -> float:
        """Estimates the busiest multiprocessor's products and loads, for a unit of K."""
        products = max(d.rows, wgmma.ROWS) * d.columns
        return self._waves(d) / d.slices * math.hypot(products, PRODUCTS_PER_LOAD * (d.rows + d.columns))

    def _divisions(self) -> Iterator[Decisions]:
        """Tiles, with their clusters and splits."""
        gemm, choices = self._gemm, self._choices
        for swap, (cluster_m, cluster_n) in itertools.product(choices["swap"], MULTICASTS):
            if cluster_m not in choices["cluster_m"] or (gathers(gemm) and cluster_n > 1):
                continue
            plain = Decisions(
                0, 0, choices["tile_k"][0], 2, swap=swap, cluster_m=cluster_m, cluster_n=cluster_n
            )
            for rows in up_to_cover(FULL_ROWS, gemm.width) if swap else up_to_cover(TILE_ROWS, self._tallest):
                for tile in (*self._tiles(plain, rows), *self._mirrored(plain, rows)):
                    yield tile
                    if tile.sharers == 1:
                        yield from self._splits(tile)

    def _tiles(self, plain: Decisions, rows: int) -> list[Decisions]:
        """Round widths, and for each of the smallest numbers of waves the narrowest that needs no more."""
        gemm = self._gemm
        is_across = gemm.a_layout == "km" if plain.swap else gemm.b_layout == "kn"
        step = wgmma.COLUMN_STEP * (
            2 if is_across or (byte_width(gemm.out_dtype) == 1 and not plain.swap) else 1
        )
        widths = tuple(
            width
            for width in instruction_of(gemm).columns
            if width % step == 0 and width * rows * (1 + gemm.is_gated) <= MOST_ACCUMULATORS
        )
        tiles = [
            plain.but(tile_m=width, tile_n=rows) if plain.swap else plain.but(tile_m=rows, tile_n=width)
            for width in up_to_cover(widths, self._tallest if plain.swap else gemm.width)
        ]
        tiles = [tile for tile in tiles if keeps_to_a_part(gemm, tile.tile_n)]
        narrowest = {self._waves(tile): tile.columns for tile in reversed(tiles)}
        fitted = [narrowest[waves] for waves in sorted(narrowest)[:FITTED_WIDTHS]]
        return [tile for tile in tiles if tile.columns in (*fitted, *ROUND_WIDTHS)]

    def _mirrored(self, plain: Decisions, rows: int) -> Iterator[Decisions]:
        tile = plain.but(tile_m=rows, tile_n=rows * plain.cluster_m // plain.cluster_n, mirror=1)
        fits = tile.tile_n <= wgmma.MAX_COLUMNS and rows * tile.tile_n <= MOST_ACCUMULATORS
        if self._gemm.symmetric and fits and rows in FULL_ROWS and not plain.swap:
            yield tile

    def _splits(self, tile: Decisions) -> Iterator[Decisions]:
        """Yields, for each size of cluster, the splits that give every block a multiprocessor of its own."""
        # Turning quantised weights into floats keeps a warp waiting, which a second block fills.
        for cluster_k, residents in itertools.product(
            self._choices["cluster_k"], range(1, 2 + self._gemm.is_quantised)
        ):
            most_slices = min(
                residents
                * usable_multiprocessors(self._gpu.multiprocessors, cluster_k)
                // self._blocks(tile),
                ceil_div(self._gemm.k, tile.tile_k) // LEAST_SLICE_STEPS,
            )
            # A swapped tile's few columns go to one block. Groups have no other split, so theirs also grow.
            excess = -tile.columns % (wgmma.COLUMN_STEP * cluster_k)
            if cluster_k > most_slices or (excess and not tile.swap):
                continue
            is_whole = not excess or (tile.columns <= FEW_ROWS and self._choices["low_latency"][-1])
            growths = {growth for growth, fits in ((0, is_whole), (excess, self._gemm.experts)) if fits}
            most = max(split for split in self._choices["split_k"] if split * cluster_k <= most_slices)
            for split, growth in itertools.product(sorted({1, most}), sorted(growths)):
                if split * cluster_k > 1:
                    yield tile.but(tile_m=tile.tile_m + growth, cluster_k=cluster_k, split_k=split)

    def _completed(self, d: Decisions) -> Decisions:
        gemm, choices = self._gemm, self._choices
        if Store.TMA not in choices["store"]:
            d = d.but(store=Store.PAIRS if d.swap else Store.ELEMENTS)
        d = d.but(low_latency=choices["low_latency"][-1], prefetch_b=choices["prefetch_b"][-1])
        stages = self._stages(d)
        needs_room = gemm.block_scales or gemm.experts or d.mirror
        if needs_room and stages < FEW_STAGES and self._stages(d.but(store_buffers=1)) > stages:
            d = d.but(store_buffers=1)  # round tiles fill shared memory so nearly that any more costs a stage
            stages = self._stages(d)
        is_early = any(choices["early_steps"]) and (d.load_a, d.load_b) == (Load.TMA, Load.TMA)
        is_early &= not d.mirror
        return d.but(
            stages=stages,
            group_m=min(
                choices["group_m"], key=lambda group: abs(group * d.tile_m * d.cluster_m - WAVE_ROWS)
            ),
            dependent_launch=1,
            clip_rows=1,
            early_reads=int(gemm.is_quantised and d.columns <= MOST_EARLY_READ_COLUMNS),
            promotion=256 if self._streams_from_memory else 128,
            early_steps=min(steps for steps in choices["early_steps"] if steps >= stages) if is_early else 0,
            stagger=self._stagger(d),
        )

    def _stages(self, d: Decisions) -> int:
        """The most that fit and are of use."""
        gemm = self._gemm
        residents = (
            ceil_div(self._blocks(d) * d.slices, self._gpu.multiprocessors) if d.slices > 1 else d.residents
        )
        layout, shared_bytes = Layout(gemm, d), self._gpu.architecture.shared_bytes
        fitting = layout.most_stages(shared_bytes // residents - KIB)
        steps = ceil_div(gemm.k, d.tile_k * d.slices) * (self._waves(d) if gemm.experts else 1)
        useful = MOST_STAGES if d.fused or (gemm.batch > 1 and d.persistent) else max(steps, LEAST_STAGES)
        most = min(fitting, useful, MOST_STAGES)
        if isinstance(gemm, LayerProduct) and d.low_latency and self._streams_from_memory:
            # With room for a block of each product, the second's weights arrive during the first.
            beside = layout.most_stages(shared_bytes // 2 - KIB)
            most = min(most, beside) if beside >= min(steps, LEAST_STAGES - 1) else most
        return max((stages for stages in STAGES if stages <= most), default=2)

    def _stagger(self, d: Decisions) -> int:
        """Chooses a stagger. The blocks of a split need none, as they start at several places already."""
        wanted = STAGGER_OF_FEW_ROWS if self._tallest <= FEW_ROWS else STAGGER_OF_MORE
        return wanted if d.slices == 1 and wanted in self._choices["stagger"] else 1

    def _blocks(self, d: Decisions) -> int:
        gemm = self._gemm
        rows, columns = d.cluster_tiles(gemm.m, gemm.width)
        if gemm.experts:
            rows = tile_rows(gemm, d.tile_m * d.cluster_m)
        tiles = rows * (rows + 1) / 2 if d.mirror else rows * columns
        return gemm.batch * math.ceil(tiles) * d.sharers

    def _waves(self, d: Decisions) -> int:
        return ceil_div(self._blocks(d), usable_multiprocessors(self._gpu.multiprocessors, d.sharers))

    def _idle_share(self, d: Decisions) -> float:
        return 1 - self._blocks(d) / (self._waves(d) * self._gpu.multiprocessors)
