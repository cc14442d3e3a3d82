"""Turns a complete frame into the kernel of its pattern."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opgen.dtypes import INDEX
from opgen.graph import expr
from opgen.graph.expr import ONE, ZERO, Expr, all_of, conjuncts, variable
from opgen.graph.node import Node
from opgen.plan.frames import Frame, formulas_of, needs_whole_rows, offsets_of, pending_in, row_width
from opgen.plan.kernels import Kernel, Map, Rows, Runs, Segments, Sort
from opgen.plan.lower import Lowering
from opgen.plan.memory import Offsets


def _batches(indices: Sequence[Expr], dims: Sequence[Expr], entry: Expr, entries: Expr) -> Expr:
    """Where a scatter's leading indices just count along with its entries: how far they count."""
    for leading in reversed(range(1, len(dims))):
        batches = expr.product(dims[:leading])
        batch = expr.ravel([expr.cast(each, INDEX) for each in indices[:leading]], dims[:leading])
        if entries // batches * batches is entries and batch is entry // (entries // batches):
            return batches
    return ONE


@dataclass(frozen=True)
class KernelBuilder:
    lower: Lowering
    # Has earlier kernels compute what is pending in formulas. The flag lets segment ids be searched for in place.
    resolved: Callable[[Sequence[Expr], bool], list[Expr]]

    def kernel(self, frame: Frame) -> Kernel:
        anchor = frame.anchor
        totals = {each: frame.total(each.attr) for each in pending_in(formulas_of(frame)) if frame.is_fused(each)}
        kernel = (Map if anchor is None else Rows if frame.is_along_rows else Kernel)(
            rows=frame.rows,
            columns=frame.columns,
            row=frame.row,
            column=frame.column,
            accumulators=list(frame.accumulators.values()),
            finishing=list(frame.finishing.values()),
            stores=frame.stores,
        )
        if isinstance(kernel, Rows):
            kernel = replace(kernel, inner=frame.inner, beside=frame.beside)
        if anchor is None or frame.is_along_rows:
            kernel = kernel.rewritten(lambda formulas: self.lower.replaced(formulas, totals))
        else:
            # Here a total exists only once its group is complete: the stores see it, the entries do not.
            final = replace(kernel, accumulators=[]).rewritten(lambda formulas: self.lower.replaced(formulas, totals))
            kernel = replace(final, accumulators=kernel.accumulators)
            starts = offsets_of(frame)
            sorts = anchor.op == "scatter" and starts is None
            kernel = self._runs(kernel, anchor) if sorts else self._segments(kernel, anchor, starts)
        searches_once = anchor is None and all(
            each.attr.size is frame.columns for each in pending_in(kernel.formulas()) if each.attr.op == "segment_ids"
        )
        kernel = kernel.rewritten(lambda formulas: self.resolved(formulas, searches_once))
        if frame.is_lazy and isinstance(kernel, Runs):
            kernel = replace(kernel, is_lazy=True, row_width=row_width(frame) if needs_whole_rows(frame) else None)
        return kernel

    def _segments(self, kernel: Kernel, anchor: Node, starts: Node | None) -> Segments:
        length = anchor.args[0].shape[-2]
        within = variable("entry", length)
        if starts:
            offsets = self.offsets(starts, length)
            return Segments(**vars(kernel), entries=length, entry=within, offsets=offsets, length=None)
        entries = kernel.rows * length
        entry, segment = variable("entry", entries), variable("segment", kernel.rows)
        kernel = kernel.rewritten(lambda formulas: self.lower.replaced(formulas, {within: entry - kernel.row * length}))
        offsets = Offsets(segment, segment * length, kernel.rows, entries)
        return Segments(**vars(kernel), entries=entries, entry=entry, offsets=offsets, length=length)

    def _runs(self, kernel: Kernel, anchor: Node) -> Runs:
        entries, dims = anchor.args[0].shape[0], anchor.attr.dims
        entry = variable("entry", entries)
        # What drops an entry from every accumulator drops it from the sort.
        first, *others = (conjuncts(each.mask) for each in kernel.accumulators)
        shared = [part for part in first if kernel.column not in part.variables and all(part in o for o in others)]
        kernel.accumulators = [
            replace(each, mask=all_of(part for part in conjuncts(each.mask) if part not in shared))
            for each in kernel.accumulators
        ]
        indices = [self.lower(each, (entry,)) for each in anchor.args[3:]]
        kept = shared + [self.lower(each.node.args[2], (entry,)) for each in kernel.accumulators]
        if len({each.node.args[2] for each in kernel.accumulators}) > 1 or anchor.args[2].op != "check":
            for each, size in zip(indices, dims, strict=True):
                kept += [expr.apply("greater_equal", each, expr.const(0, "int64"))]
                kept += [expr.apply("less", each, expr.cast(size, "int64"))]
        row = expr.ravel([expr.cast(each, INDEX) for each in indices], dims)
        key = expr.apply("where", all_of(kept), row, kernel.rows)

        # Where the formulas need only an entry's segment, the sort carries that in place of the entry.
        payload, carried = entry, entry
        for each in pending_in(kernel.formulas()):
            if each.attr.op == "segment_ids" and each.args[0] is entry is not ZERO and payload is entry:
                segment = Expr.make("var", (), INDEX, ("segment", each.attr.args[0].size))
                twins = {
                    e: segment for e in pending_in(kernel.formulas()) if e.attr is each.attr and e.args[0] is entry
                }
                trial = kernel.rewritten(lambda formulas, twins=twins: self.lower.replaced(formulas, twins))  # type: ignore[misc]
                if all(entry not in formula.variables for formula in trial.formulas()):
                    kernel, payload, carried = trial, each, segment
        sort = Sort(entries, kernel.rows, entry, *self.resolved([key, payload], True))
        batches = _batches(indices, dims, entry, entries)
        return Runs(**vars(kernel), entries=entries, entry=carried, sort=sort, batches=batches)

    def offsets(self, offsets: Node, entries: Expr) -> Offsets:
        segment = variable("segment", offsets.size)
        (start,) = self.resolved([self.lower(offsets, (segment,))], False)
        return Offsets(segment, start, offsets.size, entries)
