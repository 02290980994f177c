"""The producer, which keeps the pipeline's stages full: one thread with TMA, or a warpgroup with cp.async."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tvm.tirx.script import builder as T

from tuner.intrinsics import copies, hopper, tma, wgmma
from tuner.intrinsics.emit import Value, assign, loop, register, u32, when
from tuner.plan import ceil_div
from tuner.rules.layer_products import gathers
from tuner.rules.parts import in_its_part
from tuner.rules.wgmma import block_scales
from tuner.rules.wgmma.block import Block, PipelineState
from tuner.rules.wgmma.copier import Copier, Gatherer
from tuner.rules.wgmma.decisions import Load
from tuner.rules.wgmma.layout import EDGE, UP, WARP_THREADS, Layout
from tuner.rules.wgmma.operand import OperandTile
from tuner.rules.wgmma.work import Work
from tuner.workload import CHAINED, B
from tuner.workload.operand import part_name


def full_arrivals(layout: Layout) -> int:
    copiers = wgmma.WARPGROUP_THREADS if layout.copies else layout.gemm.block_scales * WARP_THREADS
    return (_box_bytes(layout) > 0) + copiers


def produce(block: Block) -> None:
    """Emits the producer. Its wait for the kernel before holds back all that follows its loads."""
    layout = block.layout
    # A fresh barrier has completed parity 1, so every stage starts empty.
    pipeline = PipelineState(block, phase=1)
    *of_a, b = ((Copier if tile.load == Load.COPIES else _Boxes)(block, tile) for tile in layout.operands)
    early = register("early", block.values.early_steps) if layout.decisions.early_steps else None
    with layout.scheduler.work(block) as work:
        fetched_in = layout.scheduler.staggered(work)
        byte_count = _expected_bytes(block, work, [each for each in (*of_a, b) if isinstance(each, _Boxes)])
        # Gathered rows wait for their indices, so they follow B.
        leading, trailing = ([], [Gatherer(block, work)]) if gathers(layout.gemm) else (of_a, [])
        scales = block_scales.Source(block, work) if layout.copies and layout.gemm.block_scales else None
        if early is not None:
            assert isinstance(b, _Boxes)
            _fetch_early(b, work, early, fetched_in, byte_count)
        with loop("step", work.steps) as step:
            # Peers can complete an early stage. Once it is released, a wait for it would mean the next lap.
            with _unless_early(step, early):
                pipeline.wait(pipeline.empty)
                _expect_boxes(block, pipeline.full, byte_count)
            with when(step < 1):
                hopper.await_predecessor()
                with when(block.values.late_release < 1):
                    hopper.release_successor()
            fetched = fetched_in(step)
            for each in leading:
                each.fetch(pipeline.address, pipeline.full, work, fetched)
            with when(work.left < work.top) if layout.shares_diagonal else _unless_early(step, early):
                b.fetch(pipeline.address, pipeline.full, work, fetched)
            for each in trailing:
                each.fetch(pipeline.address, pipeline.full, work, fetched)
            if scales is not None:
                scales.copy(pipeline, scales.first_block(fetched))
            if layout.copies:
                copies.arrive_after_copies(pipeline.full)
            pipeline.advance()
        if early is not None:
            assign(early, 0)
        if layout.decisions.fused:
            _fetch_chained(block, pipeline, work)
    hopper.release_successor()
    if layout.copies:
        copies.wait_for_copies()
    if layout.decisions.sharers > 1:
        # The block's shared memory must outlive the other blocks' last arrivals on its barriers.
        with loop("drain", layout.decisions.stages):
            pipeline.wait(pipeline.empty)
            pipeline.advance()


def prefetch_first_step(block: Block, work: Work) -> None:
    """Emits the consumers' prefetch of B. It needs no wait, since the L2 sees what is written later."""
    layout, tile, matrix = block.layout, block.layout.b, block.matrices["b"].of(work.batch)
    row_lines = ceil_div(tile.row_bytes, tma.LINE_BYTES)
    threads = layout.sharing_consumers * wgmma.WARPGROUP_THREADS
    with when(work.tile < block.values.clusters):
        for half, first in itertools.product(range(layout.halves), range(0, tile.rows * row_lines, threads)):
            top, left = layout.origin(tile, work, 0, half)
            line = block.thread % threads + first
            row = top + line // row_lines
            column = left + line % row_lines * (tma.LINE_BYTES // tile.element_bytes)
            inside = T.And(line < tile.rows * row_lines, T.And(row < matrix.rows, column < matrix.columns))
            copies.prefetch_line(matrix.at(row, column, tile.element_bytes), inside)


def _fetch_early(
    b: "_Boxes", work: Work, early: Value, fetched_in: Callable[[Value], Value], byte_count: Value
) -> None:
    """Fetches B before the wait for the kernel before, and leaves in `early` how many stages have it."""
    block, layout = b.block, b.block.layout
    with loop("early_step", T.min(early, work.steps)) as step, T.If(step < layout.decisions.stages):
        with T.Then():
            _expect_boxes(block, block.full_barrier(step), byte_count)
            stage = block.shared + u32(step * layout.stage_bytes)
            b.fetch(stage, block.full_barrier(step), work, fetched_in(step))
        with T.Else():
            b.prefetch(work, fetched_in(step))
    assign(early, T.min(early, layout.decisions.stages))


def _fetch_chained(block: Block, pipeline: PipelineState, work: Work) -> None:
    """A chain's second matrix takes B's place in the stages, in tiles of the same shape."""
    layout, d = block.layout, block.layout.decisions
    boxes = _Boxes(block, layout.b)
    with (
        loop("chunk", ceil_div(layout.gemm.out_n, d.tile_n)) as chunk,
        loop("step", ceil_div(d.tile_n, d.tile_k)) as step,
    ):
        pipeline.wait(pipeline.empty)
        hopper.mbarrier_expect(pipeline.full, layout.b.bytes)
        boxes.fetch_chained(pipeline.address, pipeline.full, work._replace(left=chunk * d.tile_n), step)
        pipeline.advance()


def _unless_early(step: Value, early: Value) -> AbstractContextManager[None]:
    return nullcontext() if early is None else when(step >= early)


def _box_bytes(layout: Layout) -> int:
    boxed = (tile for tile in layout.operands if tile.load != Load.COPIES)
    return sum(tile.bytes * layout.halves_of(tile) for tile in boxed) + layout.scales_bytes


def _expected_bytes(block: Block, work: Work, loaders: list["_Boxes"]) -> Value:
    """Starts the loaders on a tile, and returns what TMA delivers to each of its stages."""
    layout = block.layout
    spared = sum(each.start(work) for each in loaders)
    if layout.shares_diagonal:
        spared += T.Select(work.left < work.top, 0, layout.b.bytes)
    byte_count = _box_bytes(layout) - spared
    return register("byte_count", byte_count) if any(map(layout.clips, layout.operands)) else byte_count


def _expect_boxes(block: Block, barrier: Value, byte_count: Value) -> None:
    if _box_bytes(block.layout):
        with _one_thread(block):
            hopper.mbarrier_expect(barrier, byte_count)


def _one_thread(block: Block) -> AbstractContextManager[None]:
    return when(block.thread % wgmma.WARPGROUP_THREADS < 1) if block.layout.copies else nullcontext()


def _unless_shared(batch: Value, stride: Value) -> Value:
    """A box's third coordinate. A matrix that the whole batch shares is mapped as a batch of one."""
    return None if batch is None else T.Select(stride > 0, batch, 0)


class _Boxes:
    """Fetches this block's part of a tile with TMA. What lies outside the matrix is clipped, or is zeros."""

    def __init__(self, block: Block, tile: OperandTile) -> None:
        self.block, self._tile, d = block, tile, block.layout.decisions
        self._policy = block.values[f"{tile.name}_policy"]
        down, across = block.layout.scheduler.place_in_cluster(block.rank)
        part, spacing = (across, d.cluster_m) if tile.name == "a" else (down, 1)
        self._part, self._first_row = part, part * tile.box[1] if tile.parts > 1 else 0
        pattern = sum(1 << sharer * spacing for sharer in range(tile.sharers))
        self._receivers = u32(pattern) << u32(block.rank - part * spacing) if tile.sharers > 1 else None
        self._map, self._has_rows = block.maps[tile.name], None

    def start(self, work: Work) -> Value:
        """Chooses the map for this block's part of a tile. Returns the bytes that clipping spares a stage."""
        block, tile = self.block, self._tile
        if not block.layout.clips(tile):
            return 0
        left = block.height - work.top if tile.name == "a" else block.width - work.left
        rows = register("rows", 1 if block.layout.has_one_row(tile) else T.max(T.min(left, tile.rows), 0))
        whole, edge = (T.reinterpret("uint64", block.maps[tile.name + end]) for end in ("", EDGE))
        self._map = register("map", T.Select(rows - self._first_row < tile.box[1], edge, whole), "uint64")
        self._has_rows = rows > self._first_row if block.layout.decisions.sharers > 1 else None
        return (tile.rows - rows) * tile.row_bytes

    def fetch(self, stage: Value, barrier: Value, work: Work, step: Value) -> None:
        with _one_thread(self.block):
            with self._in_turn(step):
                for half in range(self.block.layout.halves_of(self._tile)):
                    self._load(stage, barrier, half, self._boxes(self._tile.name, work, step, half))
            if self._tile.name == "b":
                self._fetch_scales(stage, barrier, work, step)

    def fetch_chained(self, stage: Value, barrier: Value, work: Work, step: Value) -> None:
        with self._in_turn(step):
            self._load(stage, barrier, 0, self._boxes(CHAINED, work, step, 0))

    def prefetch(self, work: Work, step: Value) -> None:
        with self._in_turn(step):
            for half in range(self.block.layout.halves_of(self._tile)):
                for box in self._boxes(self._tile.name, work, step, half):
                    copies.prefetch_box(box, self._policy)

    def _load(self, stage: Value, barrier: Value, half: int, boxes: Iterator[copies.Box]) -> None:
        tile = self._tile
        first = self.block.layout.offsets[tile.name] + half * tile.bytes + self._first_row * tile.width
        for slab, box in enumerate(boxes):
            copies.load_box(
                stage + u32(first + slab * tile.slab_bytes), box, barrier, self._policy, self._receivers
            )

    def _fetch_scales(self, stage: Value, barrier: Value, work: Work, step: Value) -> None:
        layout, gemm = self.block.layout, self.block.layout.gemm
        for index, (half, name) in enumerate(itertools.product(range(layout.halves), gemm.scale_names)):
            k = (work.first_step + step) * layout.decisions.tile_k
            group = T.truncdiv(k, gemm.group_size) if gemm.group_size else 0
            expert = _unless_shared(work.corner.expert, self.block.tensors.placed(name).batch)
            box = copies.Box(self.block.maps[name], layout.first_column(work, half), group, expert)
            target = stage + u32(layout.offsets["scales"] + index * layout.scale_bytes)
            copies.load_box(target, box, barrier, self._policy)

    @contextmanager
    def _in_turn(self, step: Value) -> Iterator[None]:
        """Encloses a step's loads, if they are this block's and it has any rows."""
        tile = self._tile
        with (
            when(T.truncmod(step, tile.sharers) == self._part)
            if tile.parts < tile.sharers
            else nullcontext(),
            nullcontext() if self._has_rows is None else when(self._has_rows),
        ):
            yield

    def _boxes(self, name: str, work: Work, step: Value, half: int) -> Iterator[copies.Box]:
        tile, layout, batch = self._tile, self.block.layout, work.matrix_of(name)
        row, column = layout.origin(tile, work, step, half)
        if batch is not None:
            batch = _unless_shared(batch, self.block.matrices[name].batch_stride)
        mapped = UP if half and layout.has_alternate_rows else name
        tensor_map = self._map if mapped == tile.name else self.block.maps[mapped]
        if name == "b" and layout.gemm.b_parts:
            tensor_map, row = self._part_at(work.left, half)
        for slab in range(tile.slabs):
            yield copies.Box(tensor_map, column + slab * tile.box[0], row + self._first_row, batch)

    def _part_at(self, left: Value, half: int) -> tuple[Value, Value]:
        """The map of the part of B that holds a tile, and the tile's first row in it."""
        gemm, maps = self.block.layout.gemm, self.block.maps
        if gemm.is_gated:
            return maps[part_name(B, half).strip("<>")], left
        tensor_map = in_its_part(
            gemm, B, left, lambda name, _: T.reinterpret("uint64", maps[name.strip("<>")])
        )
        return tensor_map, in_its_part(gemm, B, left, lambda _, row: row)
