"""From an array node to the scalar expression for one of its elements.

Views and lookups dissolve into addresses here, which is why they never need a kernel.
"""

from collections.abc import Container, Generator, Mapping, Sequence

from opgen import limits
from opgen.dtypes import INDEX
from opgen.functions import FUNCTIONS
from opgen.graph import expr, views
from opgen.graph.assumptions import equal
from opgen.graph.expr import FALSE, ONE, TRUE, ZERO, Expr, all_of
from opgen.graph.node import REDUCING, Node
from opgen.plan.memory import Storage

MOST_INTERLEAVED = 4

type Position = tuple[Expr, ...]
# The guard is false where the element is not wanted, and its position may then be out of range.
type Query = tuple[Node, Position, Expr]
# Generators in place of recursion: a fold over a long list is deeper than Python's stack.
type Lowered = Generator[Query, Expr, Expr]


class Lowering:
    def __init__(
        self, stored: dict[Node, Storage], names: Mapping[Node | Expr, str], written_out: Container[Node]
    ) -> None:
        """The sums in `written_out` become elementwise work."""
        self.written_out = written_out
        self.stored = stored
        self.names = names
        self.labels = {each: name for each, name in names.items() if isinstance(each, Expr)}
        self.known: dict[Query, Expr] = {}

    def __call__(self, node: Node, position: Position) -> Expr:
        root = (node, position, TRUE)
        stack = [(root, self._lower(*root))]
        answer: Expr | None = None
        most_known = len(self.known) + limits.STEPS_PER_ELEMENT
        while stack:
            if len(self.known) > most_known:
                raise limits.TooLarge(f"one element of a result may rest on at most {limits.STEPS_PER_ELEMENT} steps")
            query, steps = stack[-1]
            try:
                asked = next(steps) if answer is None else steps.send(answer)
            except StopIteration as done:
                answer = self.known[query] = done.value
                if query[0] in self.names:
                    self.labels.setdefault(done.value, self.names[query[0]])
                stack.pop()
                continue
            if (answer := self.known.get(asked)) is None:
                stack.append((asked, self._lower(*asked)))
        return self.known[root]

    def flat(self, node: Node, at: Expr) -> Expr:
        return self(node, expr.unravel(at, node.shape))

    def replaced(self, formulas: Sequence[Expr], changes: dict[Expr, Expr]) -> list[Expr]:
        """Labels follow their values."""
        return expr.rewrite(formulas, changes, self.labels)

    def _lower(self, node: Node, position: Position, guard: Expr) -> Lowered:
        op, args = node.op, node.args
        if node.is_empty or guard is FALSE:
            return expr.const(0, node.dtype)
        if node in self.stored:
            return self.stored[node].load(position, guard)
        if op == "fill":
            return node.attr  # type: ignore[no-any-return]
        if op == "refused":
            return Expr.make(op, (), "bool")
        if op == "iota":
            return expr.cast(position[0], node.dtype)
        if node in self.written_out:
            return (yield from _short_sum(node, position, guard))
        if op in REDUCING:
            return Expr.make("pending", (*position, guard), node.dtype, node)
        if op == "segment_ids":
            return expr.cast(Expr.make("pending", (*position, guard), INDEX, node), node.dtype)
        if op in ("lookup", "concatenate", "unslice"):
            rule = {"lookup": _lookup, "concatenate": _concatenate, "unslice": _unslice}[op]
            return (yield from rule(node, position, guard))
        operands = []
        for arg in args:
            operands.append((yield arg, _source_position(node, arg, position), guard))
        if op == "floor_divide" and _is_position(args[0]) and (quotient := _of_position(*operands)) is not None:
            return quotient
        if op in FUNCTIONS:
            return expr.apply(op, *operands)
        if op == "check":
            value, low, stop, given = operands
            return Expr.make(op, (value, low, stop, expr.ravel(position, node.shape), given, guard), "bool", node.attr)
        return expr.cast(operands[0], node.dtype)


def _short_sum(node: Node, position: Position, guard: Expr) -> Lowered:
    total = zero = expr.const(0, node.dtype)
    for term in range(node.args[0].shape[1].attr):
        at = position[0], expr.index(term), position[1]
        value, mask = (yield node.args[0], at, guard), (yield node.args[1], at, guard)
        total = expr.apply("add", total, expr.apply("where", mask, value, zero))
    return total


def _is_position(node: Node) -> bool:
    return _is_position(node.args[0]) if node.op in ("reshape", "broadcast") else node.op in ("iota", "segment_ids")


def _of_position(dividend: Expr, divisor: Expr) -> Expr | None:
    """A position over a size takes a multiplication, and not a 64-bit division."""
    if not dividend.op == divisor.op == "cast":
        return None
    (position,), (size,) = dividend.args, divisor.args
    is_size = size.op in ("size", "extent", "product") and size.on_host and expr.is_natural(size)
    return expr.cast(position // size, "int64") if is_size else None


def _broadcast(operand: Node, position: Position) -> Position:
    own = position[len(position) - operand.ndim :]
    return tuple(ZERO if size is ONE else at for at, size in zip(own, operand.shape, strict=True))


def _source_position(node: Node, operand: Node, position: Position) -> Position:
    if node.op == "reshape":
        return reshaped(position, node.shape, operand.shape)
    if node.op == "transpose":
        return views.permuted(position, views.inverse_order(node.attr))
    if node.op == "slice":
        axis, start, step = node.attr
        return views.with_size(position, axis, start + position[axis] * step)
    return _broadcast(operand, position)


def reshaped(position: Position, shape: Position, to: Position) -> Position:
    """The same element's position in the shape `to`. Axes that the two shapes share pass straight."""
    source = [(at, size) for at, size in zip(position, shape, strict=True) if size is not ONE]
    sizes = [size for size in to if size is not ONE]
    head: list[Expr] = []
    tail: list[Expr] = []
    while source and sizes and source[-1][1] is sizes[-1]:
        tail.insert(0, source.pop()[0])
        sizes.pop()
    while source and sizes and source[0][1] is sizes[0]:
        head.append(source.pop(0)[0])
        sizes.pop(0)
    flat = expr.ravel([at for at, _ in source], [size for _, size in source])
    moved = iter((*head, *expr.unravel(flat, sizes), *tail))
    return tuple(ZERO if size is ONE else next(moved) for size in to)


def _lookup(node: Node, position: Position, guard: Expr) -> Lowered:
    table, valid, *indices = node.args
    split = node.ndim - (table.ndim - len(indices))
    entry = position[:split]
    found = yield valid, _broadcast(valid, entry), guard
    rows = []
    for each, size in zip(indices, table.shape, strict=False):
        row = expr.cast((yield each, _broadcast(each, entry), guard), INDEX)
        # A value from data or from a scalar stays opaque, so that nothing is assumed about it.
        is_opaque = row.op in ("cast", "pending") or row.on_host
        rows.append(expr.bounded(row, size) if is_opaque and row is not ZERO else row)
    value = yield table, (*rows, *position[split:]), all_of([guard, found])
    return expr.apply("_poison", found, value)


def _interleaves(node: Node, axis: int, parts: int) -> bool:
    """Whether a thread's vector takes in all parts, so that guarding each would only split its loads."""
    return axis == node.ndim - 1 and parts <= MOST_INTERLEAVED


def _concatenate(node: Node, position: Position, guard: Expr) -> Lowered:
    axis, at = node.attr, position[node.attr]
    start = ZERO
    choices: list[tuple[Expr, Expr]] = []
    for part in node.args:
        stop = start + part.shape[axis]
        before_stop = TRUE if len(choices) == len(node.args) - 1 else at < stop
        inside = all_of([guard, TRUE if start is ZERO else at >= start, before_stop])
        is_read_anyway = part.shape[axis] is ONE and _interleaves(node, axis, len(node.args))
        within, wanted = (ZERO, guard) if is_read_anyway else (at - start, inside)
        choices.append((before_stop, (yield part, views.with_size(position, axis, within), wanted)))
        start = stop
    value = choices.pop()[1]
    for condition, choice in reversed(choices):
        value = expr.apply("where", condition, choice, value)
    return value


def _unslice(node: Node, position: Position, guard: Expr) -> Lowered:
    (part,), (axis, start, step) = node.args, node.attr
    at, span = position[axis], part.shape[axis] * abs(step)
    is_phase = start.op == "const" and 0 <= start.attr < step
    if is_phase and _interleaves(node, axis, step) and equal(span, node.shape[axis]):
        value = yield part, views.with_size(position, axis, at // step), guard
        return expr.apply("where", expr.apply("equal", at % step, start), value, expr.const(0, node.dtype))
    distance = at - start if step > 0 else start - at
    ends = [at >= start, at < start + span] if step > 0 else [at < start + 1, at >= start + 1 - span]
    inside = all_of([*ends, expr.apply("equal", distance % abs(step), ZERO)])
    value = yield part, views.with_size(position, axis, distance // abs(step)), all_of([guard, inside])
    return expr.apply("where", inside, value, expr.const(0, node.dtype))
