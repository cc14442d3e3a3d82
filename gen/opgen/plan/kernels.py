"""What each kernel computes, before any thread has been assigned to it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from opgen.graph.expr import ONE, TRUE, ZERO, Expr, rewrite, variable
from opgen.graph.node import Node
from opgen.plan.memory import Buffer, Offsets


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    address: Expr
    value: Expr
    per_column: bool = True  # or else one value for the whole row
    adds: bool = False  # to what is there, and only where the value is not 0
    packed: bool = False  # as one vector, which starts at `address`
    condition: Expr = TRUE  # the same all along a row
    sums_rows: bool = False  # the rows that one block takes, and is stored once, with the block's number as row

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return self.address, self.value, self.condition


@dataclass(frozen=True)
class Accumulator:
    node: Node
    value: Expr
    mask: Expr
    position: Expr  # what an `argmax` records
    per_column: bool
    follows: Node | None = None  # the running maximum that this sum is relative to

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return self.value, self.mask, self.position


@dataclass(kw_only=True)
class Kernel:
    """Work on `rows` x `columns` elements, as formulas in the variables `row` and `column`."""

    rows: Expr
    columns: Expr
    row: Expr
    column: Expr
    accumulators: list[Accumulator] = field(default_factory=list)
    finishing: list[Accumulator] = field(default_factory=list)  # along a row whose entries are all in
    stores: list[Store] = field(default_factory=list)

    def formulas(self) -> list[Expr]:
        """The formulas that run for every column."""
        found = [part for each in (*self.accumulators, *self.finishing) for part in each.formulas]
        return found + [part for each in self.stores for part in each.formulas]

    def all_formulas(self) -> list[Expr]:
        return self.formulas()

    def rewritten(self, change: Callable[[list[Expr]], Iterable[Expr]]) -> Self:
        new = iter(change(self.formulas()))
        accumulators, finishing = (
            [replace(each, value=next(new), mask=next(new), position=next(new)) for each in group]
            for group in (self.accumulators, self.finishing)
        )
        stores = [replace(each, address=next(new), value=next(new), condition=next(new)) for each in self.stores]
        return replace(self, accumulators=accumulators, finishing=finishing, stores=stores)


class Map(Kernel):
    """Independent elements, seen as one long row."""

    def in_rows(self, rows: Expr, columns: Expr, labels: dict[Expr, str]) -> Self:
        row, column = variable("row", rows), variable("column", columns)
        parts = {self.column: row * columns + column, self.column // columns: row}
        split = replace(self, rows=rows, columns=columns, row=row, column=column)
        return split.rewritten(lambda formulas: rewrite(formulas, parts, labels))


@dataclass(kw_only=True)
class Tiled(Kernel):
    """A map over rows and columns, whose formulas may read operands from tiles in shared memory."""

    tiles: dict[Expr, Expr]  # by the variable that stands for a tile, what fills it


@dataclass(kw_only=True)
class Rows(Kernel):
    """Reductions along each row, where later ones and the stores may use earlier ones."""

    summing_blocks: Expr | None = None  # if each takes many rows, for stores that sum them
    # Rows along an outer axis: for each value of `row`, so many lie side by side, and `beside` tells them apart.
    inner: Expr = ONE
    beside: Expr = ZERO


@dataclass(kw_only=True)
class Grouped(Kernel):
    """Each result row reduces some of the `entries`, column by column, and is then stored."""

    entries: Expr
    entry: Expr


@dataclass(kw_only=True)
class Segments(Grouped):
    """A row's entries are consecutive."""

    offsets: Offsets
    length: Expr | None  # of every segment, where the host knows it

    def all_formulas(self) -> list[Expr]:
        return [*self.formulas(), self.offsets.start]


@dataclass(frozen=True)
class Sort:
    """Pairs of `key` and `payload`, formulas in `entry`. Entries with the key `rows` are dropped."""

    entries: Expr
    rows: Expr
    entry: Expr
    key: Expr
    payload: Expr


@dataclass(kw_only=True)
class Runs(Grouped):
    """A row's entries are brought together by a sort; `entry` is the sort's payload."""

    sort: Sort
    batches: Expr = ONE  # equal parts of the entries, each of which goes to its own equal part of the rows
    is_lazy: bool = False  # whether rows without entries are left alone
    # If set, one group must hold each whole row, and with vectors of this width it can.
    row_width: int | None = None

    def all_formulas(self) -> list[Expr]:
        return [*self.formulas(), self.sort.key, self.sort.payload]


@dataclass(frozen=True)
class Test:
    """A check of its own, for `size` positions."""

    size: Expr
    position: Expr
    check: Expr
