"""Cuts a graph into kernels.

A kernel forms around one reduction. It takes in the elementwise work before and after it, the other
reductions over the same groups, and every result of its shape. What it needs at any other position
goes through scratch memory.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.graph import expr
from opgen.graph.assumptions import holds
from opgen.graph.dag import walk
from opgen.graph.expr import ONE, ZERO, Expr, conjuncts, variable
from opgen.graph.node import REDUCING, Node
from opgen.graph.reductions import counter_dtype
from opgen.graph.views import permuted
from opgen.plan import rescaling
from opgen.plan.builder import KernelBuilder
from opgen.plan.frames import (
    ACCUMULATOR_BYTES,
    LONGEST_WHOLE_ROW,
    Frame,
    accumulator_bytes,
    along_rows,
    final_formulas_of,
    formulas_of,
    grouping,
    has_strided_rows,
    is_worth_sharing_reads,
    needs_whole_rows,
    offsets_of,
    pending_in,
    row_width,
)
from opgen.plan.kernels import Accumulator, Kernel, Store, Test
from opgen.plan.lower import Lowering, reshaped
from opgen.plan.memory import Buffer, Storage, contiguous


@dataclass(frozen=True)
class Target:
    """A node to be written to memory."""

    node: Node
    storage: Storage
    adds: bool = False
    condition: Node | None = None  # the rows to write, which are those that scatters reach
    is_in_order: bool = False  # whether a kernel must go through `node` as it stands, and not undo a transposition


def nodes_under(targets: Iterable[Target], stored: Container[Node]) -> list[Node]:
    """Operands first, down to those that are `stored`."""
    return walk([node for each in targets for node in (each.node, each.condition) if node], stored.__contains__)


def _without_needless_poison(value: Expr) -> Expr:
    """A guarded load gives NaN by itself."""
    if value.op == "_poison" and value.args[1].op == "load":
        valid, load = value.args
        if set(conjuncts(valid)) <= set(conjuncts(load.args[1])):
            return load
    return value


class Fusion:
    def __init__(self, lower: Lowering) -> None:
        self.lower = lower
        self.builder = KernelBuilder(lower, self._resolved)
        self.kernels: list[Kernel] = []
        self.scratch: dict[Buffer, Expr] = {}  # sizes in bytes
        self.in_scratch: dict[Node, Storage] = {}
        # Reductions that a kernel holds in registers, and stores once another kernel asks.
        self.providers: dict[Node, tuple[Kernel, Frame]] = {}

    def new_scratch(self, node: Node, dtype: str) -> Storage:
        label = self.lower.names.get(node) or (node.mode if node.op in REDUCING else node.op)
        buffer = Buffer(f"{label}#{len(self.scratch)}", dtype)
        self.scratch[buffer] = node.size * dtypes.itemsize(dtype)
        return contiguous(buffer, node.shape)

    def compute(self, targets: Sequence[Target]) -> None:
        waiting = [target for target in targets if not target.node.is_empty]
        updates = [each for each in waiting if each.condition and each.condition.constant is not False]
        waiting = [each for each in waiting if each.condition is None]
        while waiting:
            self._emit(self._next_frame(waiting))
        for rows in dict.fromkeys(map(self._scatters, updates)):
            waiting = [each for each in updates if self._scatters(each) == rows]
            if frame := self._lazy_frame(waiting, rows):
                self._emit(frame)
                continue
            while waiting:
                self._emit(self._next_frame(waiting))

    def _scatters(self, target: Target) -> frozenset[Node]:
        """Those that decide which rows are written."""
        assert target.condition is not None
        found = walk([target.condition], stop=lambda node: node.op == "scatter" or node in self.lower.stored)
        return frozenset(node for node in found if node.op == "scatter")

    def _lazy_frame(self, targets: Sequence[Target], counts: frozenset[Node]) -> Frame | None:
        """One kernel that makes each row's gradient and updates that row, if there can be one."""
        nodes = walk([target.node for target in targets], stop=lambda node: node.op == "scatter")
        scatters = [*(node for node in nodes if node.op == "scatter"), *counts]
        if len(counts) != 1 or len(set(map(grouping, scatters))) > 1:
            return None
        anchor = min(scatters, key=lambda node: node.shape[1] is ONE)
        frame = Frame(anchor, anchor.shape[0], anchor.shape[1], is_lazy=True)
        if not all(self._add(frame, target) for target in targets):
            return None
        if not all(frame.is_fused(each) for each in pending_in(final_formulas_of(frame))):
            return None
        return None if needs_whole_rows(frame) and row_width(frame) is None else frame

    def copy(self, nodes: Iterable[Node], targets: Sequence[Target] = ()) -> list[Target]:
        """From here on, reads `nodes` from contiguous copies in scratch memory.

        New results among `targets` that they rest on are made along with them. Gives the other targets.
        """
        for node in nodes:
            storage, below = self.new_scratch(node, node.dtype), set(walk([node], self.lower.stored.__contains__))
            along = [each for each in targets if each.storage.buffer.is_result and each.node in below]
            self.compute([Target(node, storage), *along])
            targets = [each for each in targets if each not in along]
            self.lower.stored[node] = storage
            self.lower.known.clear()
        return list(targets)

    def tests(self, checks: Sequence[Node]) -> list[Test]:
        positions = [variable("position", check.size) for check in checks]
        formulas = self._resolved([self.lower.flat(*pair) for pair in zip(checks, positions, strict=True)], True)
        return list(map(Test, (check.size for check in checks), positions, formulas))

    def _is_open(self, node: Node) -> bool:
        return node.op in REDUCING and node not in self.providers

    def _open_in(self, target: Target) -> list[Node]:
        probe = self.lower.flat(target.node, variable("column", target.node.size))
        return list(dict.fromkeys(each.attr for each in pending_in([probe]) if self._is_open(each.attr)))

    def _next_frame(self, waiting: list[Target]) -> Frame:
        """Starts a kernel, and moves the targets that it can serve out of `waiting`."""
        first, frame = next(
            ((target, frame) for target in waiting if (frame := self._anchored(target, waiting))),
            (waiting[0], None),
        )
        if frame is None:
            frame = Frame(None, ONE, first.node.size)
            self._add(frame, first)
        waiting.remove(first)
        for target in list(waiting):
            if joined := self._joined(frame, target):
                frame = joined
                waiting.remove(target)
        return frame

    def _anchored(self, target: Target, waiting: Sequence[Target]) -> Frame | None:
        """A frame around the widest reduction that `target` reads at its own position, if there is one."""
        for anchor in sorted(self._open_in(target), key=lambda node: node.shape[1] is ONE):
            rows, columns, *inner = anchor.args[0].shape if self._holds_rows(anchor, target, waiting) else anchor.shape
            frame = Frame(anchor, rows, columns, expr.product(inner))
            if self._add(frame, target) and anchor in frame.accumulators:
                return frame
        return None

    def _holds_rows(self, anchor: Node, target: Target, waiting: Sequence[Target]) -> bool:
        """Whether the kernel is to go through the elements that `anchor` reduces, and so can store their like."""
        if along_rows(anchor):
            return True
        whole = [each for each in waiting if each.node.size is anchor.args[0].size]
        if not whole or not has_strided_rows(anchor):
            return False
        return target in whole or (not all(map(self._open_in, whole)) and is_worth_sharing_reads(anchor))

    def _joined(self, frame: Frame, target: Target) -> Frame | None:
        trial = frame.copy()
        if not self._add(trial, target):
            return None
        if frame.anchor is None:
            return trial
        shares_work = any(trial.is_fused(each) for each in pending_in([trial.stores[-1].value]))
        if not shares_work and not frame.is_along_rows:
            return None
        # It must not wait, by way of another kernel, for something that this one computes.
        earlier = {each.attr for each in pending_in(formulas_of(frame))}
        others = [e.attr for e in pending_in(formulas_of(trial)) if not trial.is_fused(e) and e.attr not in earlier]
        needed = walk(others, stop=lambda node: node in self.providers or node in self.lower.stored)
        if any(node in trial.accumulators for node in needed) or (not shares_work and any(map(self._is_open, others))):
            return None
        return trial

    def _add(self, frame: Frame, target: Target) -> bool:
        node = target.node
        per_column = frame.spans(node.size)
        if not per_column and (node.size is not frame.rows * frame.inner or frame.anchor is None):
            return False
        # A reduction's results stay in their own order, and the store does any transposing.
        outer = []
        may_move = frame.anchor is not None and not target.is_in_order
        while may_move and node.op in ("reshape", "transpose") and node not in self.lower.stored:
            outer.append(node)
            node = node.args[0]
        at = frame.row, frame.column if per_column else ZERO, frame.beside
        position = reshaped(at, (frame.rows, frame.columns if per_column else ONE, frame.inner), node.shape)
        value = self.lower(node, position)
        for view in reversed(outer):
            if view.op == "reshape":
                position = reshaped(position, view.args[0].shape, view.shape)
            else:
                position = permuted(position, view.attr)
        storage = target.storage
        value = value if target.adds else expr.cast(value, storage.buffer.dtype)
        store = Store(storage.buffer, storage.address(position), value, per_column, target.adds)
        if target.condition:
            store = replace(store, condition=self.lower(target.condition, position))
        frame.stores.append(store)
        self._take_in(frame, [value, store.condition])
        return True

    def _take_in(self, frame: Frame, formulas: list[Expr]) -> None:
        """Gives the frame an accumulator for each reduction in `formulas` that fits it."""
        for pending in pending_in(formulas):
            node = pending.attr
            is_along_row = node.op == "reduce" and node.args[0].shape == (frame.rows, frame.columns, ONE)
            if frame.is_lazy and is_along_row and node not in frame.finishing:
                frame.finishing[node] = self._along_row(frame, node)
            if node in frame.accumulators or not self._is_open(node) or not frame.fits(pending):
                continue
            if frame.is_along_rows:
                accumulator = self._along_row(frame, node)
                # A row that stays in registers is read once anyway.
                is_long = holds(frame.columns >= LONGEST_WHOLE_ROW + 1)
                frame.accumulators[node] = self._following(frame, accumulator, frame.column) if is_long else accumulator
            elif sum(map(accumulator_bytes, [node, *frame.accumulators])) <= ACCUMULATOR_BYTES:
                entry = variable("entry", node.args[0].shape[-2])
                position = (frame.row,) * (node.op == "reduce") + (entry, pending.args[1])
                value, mask = self._within_segment(frame, node, [self.lower(arg, position) for arg in node.args[:2]])
                recorded = entry if node.mode.startswith("arg") else ZERO
                accumulator = Accumulator(node, value, mask, recorded, node.shape[1] is not ONE)
                frame.accumulators[node] = self._following(frame, accumulator, entry)

    def _along_row(self, frame: Frame, node: Node) -> Accumulator:
        """Takes in the reductions that `node` reads first, so that they come before it."""
        value, mask = (self.lower(arg, (frame.row, frame.column, frame.beside)) for arg in node.args)
        self._take_in(frame, [value, mask])
        return Accumulator(node, value, mask, frame.column, False)

    def _within_segment(self, frame: Frame, node: Node, formulas: list[Expr]) -> list[Expr]:
        """Inside a segment's own reduction, an entry's segment is simply the row."""
        if (offsets := offsets_of(frame)) is None:
            return formulas
        entry = variable("entry", node.args[0].shape[0])
        own = [
            each
            for each in pending_in(formulas)
            if each.attr.op == "segment_ids" and each.attr.args[0] is offsets and each.args[0] is entry is not ZERO
        ]
        return self.lower.replaced(formulas, dict.fromkeys(own, frame.row))

    def _following(self, frame: Frame, accumulator: Accumulator, along: Expr) -> Accumulator:
        """`accumulator`, made relative to a running maximum if it is such a sum."""
        node, value = accumulator.node, accumulator.value
        exponential = rescaling.shifted_exponential(value, along) if node.mode == "sum" else None
        if exponential is None or node.op == "scatter":
            return accumulator
        exponent, shift = exponential.args[0].args
        trial = frame.copy()
        self._take_in(trial, [shift])
        needed = pending_in([shift])
        fused = [trial.accumulators[each.attr] for each in needed if trial.is_fused(each)]
        maxima = [
            each.node
            for each in fused
            if (each.node.mode, each.value, each.mask) == ("max", exponent, accumulator.mask)
        ]
        if (
            not maxima
            or len(fused) < len(needed)
            or sum(map(accumulator_bytes, [node, *trial.accumulators])) > ACCUMULATOR_BYTES
        ):
            return accumulator
        relative = rescaling.relative_to(exponential, rescaling.reference(maxima[0], trial.position(maxima[0])))
        (value,) = self.lower.replaced([value], {exponential: relative})
        if any(trial.fits(each) for each in pending_in([value, accumulator.mask])):
            return accumulator
        frame.accumulators |= trial.accumulators
        frame.shifts |= trial.shifts | {node: shift}
        return replace(accumulator, value=value, follows=maxima[0])

    def _emit(self, frame: Frame) -> None:
        kernel = self.builder.kernel(frame)
        self.kernels.append(kernel)
        for node in () if frame.is_lazy else frame.accumulators:
            self.providers.setdefault(node, (kernel, frame))

    def _resolved(self, formulas: Sequence[Expr], searches_inline: bool) -> list[Expr]:
        """`formulas` with everything pending in them computed by earlier kernels, and loaded."""
        needed = dict.fromkeys(each.attr for each in pending_in(formulas))
        self._store([node for node in needed if node.op in REDUCING or not searches_inline])

        def loaded(value: Expr) -> Expr:
            if value.op != "pending":
                return _without_needless_poison(value)
            node, (*position, guard) = value.attr, value.args
            if node in self.in_scratch and (node.op in REDUCING or not searches_inline):
                return expr.cast(self.in_scratch[node].load(position, guard), value.dtype)
            return Expr.make("search", position, INDEX, self.builder.offsets(node.args[0], node.size))

        return expr.rewrite(formulas, {}, self.lower.labels, loaded)

    def _store(self, nodes: Sequence[Node]) -> None:
        """Puts `nodes` in scratch memory."""
        in_order = [node for node in walk(nodes, stop=self.providers.__contains__) if node in nodes]
        for node in in_order:
            if node in self.in_scratch:
                continue
            if node.op == "segment_ids":
                storage = self.new_scratch(node, counter_dtype(node.args[0].size))
                self.compute([Target(node, storage)])
                self.in_scratch[node] = storage
                continue
            if node not in self.providers:
                self._provide(node, [each for each in in_order if self._is_open(each)])
            kernel, frame = self.providers[node]
            storage = self.in_scratch.get(node) or self.new_scratch(node, node.dtype)
            if node not in self.in_scratch:
                address = storage.address(frame.position(node))
                kernel.stores.append(
                    Store(storage.buffer, address, frame.total(node), frame.accumulators[node].per_column)
                )
                self.in_scratch[node] = storage

    def _provide(self, node: Node, also_wanted: Sequence[Node]) -> None:
        """Adds a kernel that accumulates `node`, and whichever of `also_wanted` come for free."""
        waiting = [Target(each, contiguous(Buffer("", each.dtype), each.shape)) for each in also_wanted]
        waiting.sort(key=lambda t: (grouping(t.node) != grouping(node), t.node is not node))
        frame = self._next_frame(waiting)
        frame.stores.clear()
        self._emit(frame)
