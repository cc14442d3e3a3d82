"""A kernel in the making, and what decides whether reductions can share one."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from opgen import dtypes
from opgen.graph import expr
from opgen.graph.assumptions import divides, equal, holds
from opgen.graph.dag import walk
from opgen.graph.expr import ONE, ZERO, Expr, variable
from opgen.graph.node import Node
from opgen.plan import rescaling
from opgen.plan.kernels import Accumulator, Store

# Longer rows than this, when there are too few to fill the card, are split among blocks.
LONGEST_WHOLE_ROW = 32768
ENOUGH_ROWS = 96
# A block can hold several rows of this length that run along an outer axis, side by side.
LONGEST_STRIDED_ROW = 1024
FEWEST_SIDE_BY_SIDE = 16
# Up to here a launch costs more than poorly used memory sectors do.
SMALL_ARRAY = 2**18
# Smaller arrays are still in the cache when a second kernel reads them.
CACHED_ARRAY = 2**23
# For rows of these widths a sort costs little, and its equal chunks spread the work better than ragged segments do.
NARROWEST_SORTED, WIDEST_SORTED = 17, 8192
# Accumulators meet in shared memory, which holds this much for each thread.
ACCUMULATOR_BYTES = 128
# Those that move in the widest accesses come first.
ROW_WIDTHS = (4, 8, 2, 1, 16, 32, *range(12, 32, 4), *range(3, 32))


@dataclass
class Frame:
    """The iteration space of a kernel, with what has been put in it so far."""

    anchor: Node | None
    rows: Expr
    columns: Expr
    inner: Expr = ONE  # for rows along an outer axis: how many lie side by side
    accumulators: dict[Node, Accumulator] = field(default_factory=dict)
    stores: list[Store] = field(default_factory=list)
    shifts: dict[Node, Expr] = field(default_factory=dict)  # for sums that follow a maximum
    is_lazy: bool = False  # whether it stores only to the rows that its scatter reaches
    finishing: dict[Node, Accumulator] = field(default_factory=dict)  # reductions along such a row

    def __post_init__(self) -> None:
        self.row, self.column = variable("row", self.rows), variable("column", self.columns)
        self.beside = variable("beside", self.inner)

    @property
    def is_along_rows(self) -> bool:
        return self.anchor is not None and (self.inner is not ONE or along_rows(self.anchor))

    def copy(self) -> "Frame":
        return replace(self, accumulators=dict(self.accumulators), stores=list(self.stores), shifts=dict(self.shifts))

    def spans(self, size: Expr) -> bool:
        """Whether it has `size` elements, also where its rows are cut from that many, as by `reshape(-1, 8)`."""
        row_size = self.columns * self.inner
        is_cut = self.rows.op == "extent" and self.rows.args[0] is size // row_size
        return size is self.rows * row_size or (is_cut and equal(size % row_size, 0))

    def fits(self, pending: Expr) -> bool:
        """Whether the reduction is over this frame's groups, and is read at the frame's own position."""
        node = pending.attr
        if self.anchor is None or node.op != self.anchor.op:
            return False
        if self.is_along_rows:
            return node.args[0].shape == self.anchor.args[0].shape and pending.args[:2] == (self.row, self.beside)
        if grouping(node) != grouping(self.anchor):
            return False
        column = ZERO if node.shape[1] is ONE else self.column
        return pending.args[:2] == (self.row, column) and node.shape[1] in (ONE, self.columns)

    def is_fused(self, pending: Expr) -> bool:
        if pending.attr in self.finishing:
            return pending.args[0] is self.row
        return pending.attr in self.accumulators and self.fits(pending)

    def position(self, node: Node) -> tuple[Expr, ...]:
        return self.row, self.column if self.accumulators[node].per_column else self.beside

    def total(self, node: Node) -> Expr:
        if node in self.finishing:
            return Expr.make("total", (self.row,), node.dtype, node)
        total = Expr.make("total", self.position(node), node.dtype, node)
        if (maximum := self.accumulators[node].follows) is None:
            return total
        shift = self.shifts[node]
        (shift,) = expr.rewrite([shift], {each: self.total(each.attr) for each in pending_in([shift])}, {})
        return rescaling.restored(total, rescaling.reference(maximum, self.position(maximum)), shift)


def accumulator_bytes(node: Node) -> int:
    return 16 if node.mode.startswith("arg") else dtypes.itemsize(node.dtype)


def along_rows(node: Node) -> bool:
    if node.op != "reduce" or node.shape[1] is not ONE:
        return False
    rows, columns, _ = node.args[0].shape
    return holds((columns < LONGEST_WHOLE_ROW + 1) | (rows >= ENOUGH_ROWS))


def has_strided_rows(node: Node) -> bool:
    """Whether a reduction over an outer axis can keep what it reads on chip, for the work that follows it."""
    if node.op != "reduce" or node.shape[1] is ONE:
        return False
    _, length, inner = node.args[0].shape
    return holds(
        (length < LONGEST_STRIDED_ROW + 1) & ((inner >= FEWEST_SIDE_BY_SIDE) | (node.args[0].size < SMALL_ARRAY))
    )


def is_cached(elements: Expr) -> bool:
    return holds(elements < CACHED_ARRAY)


def is_worth_sharing_reads(node: Node) -> bool:
    """Whether a map should join a reduction that `has_strided_rows`. Long rows leave a block too little in flight."""
    values = node.args[0]
    return holds(values.shape[1] < LONGEST_STRIDED_ROW // 2 + 1) or is_cached(values.size)


def grouping(node: Node) -> Hashable:
    """Equal for reductions that one kernel can do together."""
    if node.op == "reduce":
        return along_rows(node), node.args[0].shape[:2]
    if node.op == "segment":
        return node.args[2], node.shape[0], node.args[0].shape[0]
    return node.args[3:], node.attr.dims


def offsets_of(frame: Frame) -> Node | None:
    """Where the groups start, for reductions over segments and for some scatters by segment ids."""
    node = frame.anchor
    if node is None or node.op != "scatter":
        return node.args[2] if node and node.op == "segment" else None
    valid, ids, *more = node.args[2:]
    is_by_ids = ids.op == "segment_ids" and ids.args[0].size is frame.rows and not more and valid.constant is True
    is_unsorted = (frame.columns < NARROWEST_SORTED) | (frame.columns >= WIDEST_SORTED + 1)
    return ids.args[0] if is_by_ids and not frame.is_lazy and holds(is_unsorted) else None


def pending_in(formulas: Iterable[Expr]) -> list[Expr]:
    return [each for each in walk(formulas, stop=lambda each: each.on_host) if each.op == "pending"]


def formulas_of(frame: Frame) -> list[Expr]:
    parts = [part for each in frame.accumulators.values() for part in (each.value, each.mask)]
    return parts + final_formulas_of(frame)


def final_formulas_of(frame: Frame) -> list[Expr]:
    parts = [part for each in frame.finishing.values() for part in (each.value, each.mask)]
    return parts + [part for store in frame.stores for part in (store.value, store.condition)]


def needs_whole_rows(frame: Frame) -> bool:
    return bool(frame.finishing) or not all(store.per_column for store in frame.stores)


def row_width(frame: Frame) -> int | None:
    """A vector width at which the lanes of one warp span a row."""
    wide = sum(accumulator_bytes(each.node) for each in frame.accumulators.values() if each.per_column)
    widths = (width for width in ROW_WIDTHS if width * wide <= ACCUMULATOR_BYTES)
    return next((w for w in widths if holds(frame.columns < 32 * w + 1) and divides(w, frame.columns)), None)
