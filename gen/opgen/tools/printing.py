"""Graph nodes as formulas for people to read. Reshapes and broadcasts are left out."""

import re
from collections import Counter
from collections.abc import Mapping

from opgen import dtypes
from opgen.functions import FUNCTIONS
from opgen.graph.dag import walk
from opgen.graph.expr import Expr
from opgen.graph.node import Node
from opgen.graph.reductions import reduced_axes
from opgen.render.expressions import operand

_LONGEST_INLINE = 60
_LONGEST_REPEATED = 16


def _is_silent(node: Node) -> bool:
    is_widening = node.op == "cast" and dtypes.is_float(node.dtype) == dtypes.is_float(node.args[0].dtype)
    return is_widening or node.op in ("reshape", "broadcast", "stop", "_poison", "_or_zero")


def _shown(node: Node) -> Node:
    while _is_silent(node):
        node = node.args[-1]
    return node


def _function(name: str, operands: list[str]) -> str:
    if (operator := FUNCTIONS[name].operator) is None:
        return f"{name}({', '.join(operands)})"
    return f" {operator} ".join(map(operand, operands)) if len(operands) == 2 else operator + operand(operands[0])


def _axis_argument(node: Node) -> str:
    values = node.args[0]
    source = values.args[0] if values.op == "reshape" else values
    order = source.attr if source.op == "transpose" else range(source.ndim)
    axes = tuple(order[axis] for axis in reduced_axes(source.shape, node) or ())
    return f", axis={axes if len(axes) > 1 else axes[0]}" if axes else ""


class Printer:
    def __init__(self, labels: Mapping[Node | Expr, str]) -> None:
        self.labels = labels
        self.names = {_shown(each): name for each, name in reversed([*labels.items()]) if isinstance(each, Node)}

    def scalar(self, value: Expr) -> str:
        if value in self.labels or value.op == "const":
            return f"{value.attr:.7g}" if isinstance(value.attr, float) else str(self.labels.get(value, value.attr))
        if value.op in ("size", "scalar"):
            return value.attr.leaf + (f".shape[{value.attr.axis}]" if value.op == "size" else "")  # type: ignore[no-any-return]
        parts = [self.scalar(arg) for arg in value.args]
        if value.op in FUNCTIONS:
            return _function(value.op, parts)
        parts += [str(value.attr)] if value.op == "product" and value.attr != 1 else []
        return {"sum": " + ", "product": " * ", "quotient": " // "}.get(value.op, "").join(map(operand, parts))

    def lines(self, results: Mapping[str, Node]) -> list[str]:
        """Assignments that end with `results`. What `compute` has named keeps that name, unexplained."""
        roots = [_shown(node) for node in results.values()]
        order = walk(roots, stop=lambda node: node in self.names or node.op in ("stored", "check"))
        uses = Counter(
            _shown(arg) for node in order if not _is_silent(node) and node not in self.names for arg in node.args
        )
        texts: dict[Node, str] = {}
        temporaries: dict[str, str] = {}
        for node in order:
            if _is_silent(node):
                continue
            texts[node] = text = self.names.get(node) or self._text(
                node, [texts.get(_shown(arg), "") for arg in node.args]
            )
            # A check's uses are mostly ones that are not shown.
            is_repeated = uses[node] > 1 and node.op != "check"
            if node not in roots and len(text) > (_LONGEST_REPEATED if is_repeated else _LONGEST_INLINE):
                texts[node] = f"t{len(temporaries) + 1}"
                temporaries[texts[node]] = text
        lines = [f"{name} = {texts[root]}" for name, root in zip(results, roots, strict=True)]
        # Some feed only operands that are not shown.
        for name, text in reversed(temporaries.items()):
            if any(re.search(rf"\b{name}\b", line) for line in lines):
                lines.insert(0, f"{name} = {text}")
        return lines

    def _text(self, node: Node, args: list[str]) -> str:
        op = node.op
        if op in FUNCTIONS:
            return _function(op, args)
        if op in ("reduce", "segment", "scatter"):
            mask = "" if node.args[1].constant is True else f", where={args[1]}"
            if op == "reduce":
                return f"{node.mode}({args[0]}{_axis_argument(node)}{mask})"
            groups = args[2] if op == "segment" else f"{', '.join(args[3:])}, {self.scalar(node.shape[0])}"
            return f"{op}_reduce({args[0]}, {groups}, {node.mode!r}{mask})"
        match op:
            case "input":
                return str(node.attr.name.replace("d:", "d"))
            case "stored":
                return str(node.attr)
            case "fill":
                return self.scalar(node.attr)
            case "iota":
                return f"arange({self.scalar(node.size)})"
            case "check":
                return f"is_valid({node.attr.name or node.attr.sources or 'index'})"
            case "cast":
                return f"{operand(args[0])}.astype({node.dtype})"
            case "lookup":
                return f"{operand(args[0])}[{', '.join(args[2:])}]"
            case "segment_ids":
                return f"segment_ids({args[0]}, {self.scalar(node.size)})"
            case "slice" | "unslice":
                axis, start, step = node.attr
                name = "slice" if op == "slice" else "zeros_around"
                return f"{name}({args[0]}, axis={axis}, start={self.scalar(start)}{f', step={step}' * (step != 1)})"
        return f"{op}({', '.join(args)}, {node.attr})"
