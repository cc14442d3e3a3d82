"""Gives each thread several neighbouring columns, so that memory moves in wide accesses."""

from dataclasses import replace

from opgen import dtypes
from opgen.graph import expr
from opgen.graph.assumptions import holds
from opgen.graph.expr import ZERO, Expr
from opgen.plan.kernels import Kernel
from opgen.plan.memory import on_device
from opgen.plan.packs import ACCESS_BYTES, LANE, Packer, is_settled_by_lane

FEWEST_LANES_ACROSS = 32


def _types(kernel: Kernel, only_along_rows: bool = False) -> list[str]:
    loads = [each for each in on_device(kernel.formulas()) if each.op == "load" and kernel.column in each.variables]
    loads = [each for each in loads if not only_along_rows or (kernel.column,) in expr.terms(each.args[0])]
    stored = [each.buffer.dtype for each in kernel.stores if each.per_column]
    return [each.dtype for each in loads] + stored or ["float32"]


def element_bytes(kernel: Kernel) -> int:
    """Indices and masks ride along; the data decides."""
    types = _types(kernel)
    return max(map(dtypes.itemsize, [*filter(dtypes.is_float, types)] or types))


def widths(kernel: Kernel) -> list[int]:
    """The vector widths worth trying, widest first."""
    if kernel.column is ZERO:
        return [1]
    # What only changes from row to row has no say, or wide data would move in halves of sectors.
    narrowest = min(map(dtypes.itemsize, _types(kernel, only_along_rows=True)))
    widest = min(ACCESS_BYTES // narrowest, 2 * ACCESS_BYTES // element_bytes(kernel))
    return [width for width in (16, 8, 4, 2, 1) if width <= widest]


def loads_across(
    kernel: Kernel, along: Expr, by_lane: Expr, lanes: Expr, fewest_lanes: int = FEWEST_LANES_ACROSS
) -> list[Expr]:
    """The loads that are contiguous in `along`, so that many `lanes` along `by_lane` would each touch a sector."""
    loads = [each for each in on_device(kernel.formulas()) if each.op == "load" and by_lane in each.variables]
    across = [each for each in loads if expr.terms(each.args[0]).get((along,)) == 1]
    return across if across and holds(lanes >= fewest_lanes) else []


def loads_across_lines(kernel: Kernel, flat: Expr) -> list[tuple[Expr, Expr]]:
    """Where `flat` counts line after line: the loads that are contiguous across the lines, with the lines' length."""
    found = []
    for load in on_device(kernel.formulas()):
        terms = expr.terms(load.args[0]) if load.op == "load" else {}
        # A value that is merely repeated along the line does not run across it.
        if any(flat in atoms for atoms in terms):
            steps = [atoms[0] for atoms, scale in terms.items() if scale == 1 and len(atoms) == 1]
            found += [(load, each.args[1]) for each in steps if each.op == "quotient" and each.args[0] is flat]
    return found


def items_in_flight(kernel: Kernel, width: int) -> int:
    """How many vectors a thread should load at once, from one array, to keep memory busy."""
    return 4 if width * element_bytes(kernel) > 8 else 8


def in_lanes(formulas: list[Expr], along: Expr, extent: Expr, width: int, labels: dict[Expr, str]) -> list[Expr]:
    """`formulas` with the variable `along` a multiple of `width`, and `along + LANE` in its former place."""
    if width == 1:
        return formulas
    packer = Packer(along, extent, width)
    formulas = expr.rewrite(formulas, {along: along + LANE}, labels, packer.shared)
    return expr.rewrite(formulas, {}, labels, packer.loads_in(formulas))


def vectorised[K: Kernel](kernel: K, width: int, labels: dict[Expr, str]) -> K:
    """`kernel` with its columns `in_lanes`."""
    if width == 1:
        return kernel
    packer = Packer(kernel.column, kernel.columns, width)
    result = kernel.rewritten(lambda formulas: in_lanes(formulas, kernel.column, kernel.columns, width, labels))
    for at, store in enumerate(result.stores):
        if (
            LANE not in store.condition.variables
            and (start := packer.start_of(store.buffer, store.address)) is not None
        ):
            result.stores[at] = replace(store, address=start, packed=True)
    return result


def _is_for_every_lane(access: Expr) -> bool:
    is_for_some = access.op == "load" and any(map(is_settled_by_lane, expr.conjuncts(access.args[1])))
    return LANE in access.variables and not is_for_some


def is_plain(kernel: Kernel) -> bool:
    """Whether the formulas also hold for vectors of one element."""
    return all(each.args[1] is LANE for each in on_device(kernel.formulas()) if each.op == "element")


def cost(kernel: Kernel, width: int) -> float:
    """Memory instructions and divisions per element."""
    costly = [each for each in on_device(kernel.formulas()) if each.op in ("load", "pack", "quotient", "search")]
    costly += [store.address for store in kernel.stores]
    return sum(1 if _is_for_every_lane(each) else 1 / width for each in costly if not is_settled_by_lane(each))


def vector_loads(kernel: Kernel, along: Expr | None = None) -> int:
    """How many registers' worth of loads one vector of columns needs, in 16-byte units, roughly.

    With `along`, only loads that change with that variable count: the others come from the cache.
    """
    loads = [each for each in on_device(kernel.formulas()) if each.op in ("load", "pack")]
    loads = [each for each in loads if along is None or along in each.variables] or loads
    return max(1, sum(2 if _is_for_every_lane(each) else each.op == "pack" for each in loads))
