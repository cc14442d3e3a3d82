"""Moves sums down the columns into a row kernel or map that reads the same arrays, as for the gradient of a bias.

Each block of that kernel then takes many rows and sums them. What is left is a sum over far fewer rows.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from opgen import dtypes
from opgen.graph import expr
from opgen.graph.expr import ONE, TRUE, Expr, computed, variable
from opgen.plan.frames import is_cached
from opgen.plan.kernels import Kernel, Map, Rows, Segments, Store
from opgen.plan.memory import Offsets, on_device
from opgen.plan.patterns.rows import rows_summed_by_block
from opgen.plan.patterns.step import Workspace

MOST_PARTIAL_SUMS = 2**21
FEWEST_ROWS_PER_THREAD, FEWEST_ROWS_PER_BLOCK = 8, 16


def summing_blocks(rows: int, columns: int, block_rows: int) -> int:
    worthwhile = rows // max(FEWEST_ROWS_PER_THREAD * block_rows, FEWEST_ROWS_PER_BLOCK)
    return max(1, min(MOST_PARTIAL_SUMS // columns, worthwhile))


def _loads(formulas: Sequence[Expr]) -> set[Expr]:
    return {each for each in on_device(formulas) if each.op == "load"}


def _joined(rows: Rows, sums: Segments, written: set[str], workspace: Workspace) -> tuple[Rows, Segments] | None:
    fits = sums.rows is ONE is rows.inner and sums.length is rows.rows and sums.columns is rows.columns is not ONE
    if not fits or not all(
        each.node.mode == "sum" and each.per_column and not each.follows for each in sums.accumulators
    ):
        return None
    terms = [expr.apply("where", each.mask, each.value, expr.const(0, each.value.dtype)) for each in sums.accumulators]
    terms = expr.rewrite(terms, {sums.entry: rows.row}, workspace.labels)
    shares_reads = any({rows.row, rows.column} <= each.variables for each in _loads(terms) & _loads(rows.formulas()))
    is_ready = not any(each.attr.name in written for each in _loads(terms))
    is_small = len(terms) <= 2 and all(dtypes.is_float(each.dtype) for each in terms)
    if not (shares_reads and is_ready and is_small) or is_cached(rows.rows * rows.columns):
        return None
    if not (block_rows := rows_summed_by_block(rows)):
        return None
    blocks = computed(summing_blocks, rows.rows, rows.columns, block_rows)
    entry, segment = variable("entry", blocks), variable("segment", ONE)
    stores, accumulators = [], []
    for term, accumulator in zip(terms, sums.accumulators, strict=True):
        buffer = workspace.allocate(term.dtype, blocks * rows.columns * dtypes.itemsize(term.dtype))
        stores.append(Store(buffer, rows.row * rows.columns + rows.column, term, sums_rows=True))
        partial = Expr.make("load", (entry * sums.columns + sums.column, TRUE), term.dtype, buffer)
        accumulators.append(replace(accumulator, value=partial, mask=TRUE))
    offsets = Offsets(segment, segment, ONE, blocks)
    return (
        replace(rows, stores=[*rows.stores, *stores], summing_blocks=blocks),
        replace(sums, accumulators=accumulators, entries=blocks, entry=entry, offsets=offsets, length=blocks),
    )


def _as_rows(kernel: Map, sums: Segments, workspace: Workspace) -> Rows | None:
    """A map over the elements that `sums` adds up, if it only makes new arrays."""
    if sums.length is None or kernel.columns is not sums.length * sums.columns:
        return None
    rows = Rows(**vars(kernel.in_rows(sums.length, sums.columns, workspace.labels)))
    return rows if all(store.buffer.is_result for store in kernel.stores) else None


def _written_by(kernels: Sequence[Kernel]) -> set[str]:
    return {store.buffer.name for kernel in kernels for store in kernel.stores}


def with_column_sums(kernels: Sequence[Kernel], workspace: Workspace) -> list[Kernel]:
    result = list(kernels)
    for first, second in itertools.combinations(range(len(result)), 2):
        early, late = result[first], result[second]
        if isinstance(early, Rows) and early.summing_blocks is None and isinstance(late, Segments):
            written = _written_by(result[first:second])
            result[first], result[second] = _joined(early, late, written, workspace) or (early, late)
        elif isinstance(early, Segments) and isinstance(late, Map) and (rows := _as_rows(late, early, workspace)):
            is_ready = _written_by(result[first:second]).isdisjoint(each.attr.name for each in _loads(late.formulas()))
            if is_ready and (joined := _joined(rows, early, set(), workspace)):
                result[first : second + 1] = *joined, *result[first + 1 : second]
    return result
