"""Fills a step's template."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opgen.dtypes import INDEX, itemsize
from opgen.graph.dag import walk
from opgen.graph.expr import ONE, TRUE, ZERO, Expr, apply, const, rewrite
from opgen.graph.node import Node
from opgen.plan.kernels import Accumulator, Grouped, Kernel, Map, Rows, Runs, Segments, Sort, Test, Tiled
from opgen.plan.memory import Buffer, on_device
from opgen.plan.packs import LANE, WITHIN_ROW
from opgen.plan.patterns.map2d import ACROSS, DOWN
from opgen.plan.patterns.step import Step
from opgen.plan.planner import Plan
from opgen.render.environment import environment
from opgen.render.hole import Effect, Hole, start_function
from opgen.render.symbols import Member, Symbols, c_type, calls_math

_LIVE = Expr.make("var", (), "bool", ("live", ZERO))


@dataclass(frozen=True)
class Source:
    """What a compiler is given."""

    text: str
    macros: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Rendered:
    step: Step
    source: Source
    members: list[Member]


@dataclass(frozen=True)
class _Declared:
    """An accumulator as the templates declare it."""

    name: str
    type: str
    is_vector: bool
    alignment: int
    followers: list["_Declared"] = field(default_factory=list)  # sums that are relative to this maximum

    @property
    def lane(self) -> str:
        return f"{self.name}[w]" if self.is_vector else self.name


def render(op: str, plan: Plan, step: Step, names: Mapping[Node | Expr, str], gated: frozenset[str]) -> Rendered:
    """The buffers named in `gated` are not written while an error is pending."""
    symbols = Symbols(step.template, plan.labels, plan.checks, plan.is_wide)
    provided: dict[str, Buffer | Expr] = {**step.buffers, **step.sizes}
    for name, value in provided.items():
        symbols.provide(name, value)
    if isinstance(step.work, Kernel):
        symbols.written = {store.buffer for store in step.work.stores}
        # Arguments get the spec's names before local variables do.
        loaded = [each.attr for each in on_device(step.work.formulas()) if each.op in ("load", "pack")]
        for buffer in (*loaded, *(store.buffer for store in step.work.stores)):
            symbols.buffer(buffer)
    symbols.gated = {buffer for buffer in symbols.written if buffer.name in gated}
    if is_gated := bool(symbols.gated) and symbols.gated == symbols.written:
        symbols.gated = set()
        symbols.faults("gate")
    holes = _HOLES[step.template](step.work, _Context(symbols, step, names))
    code = f"{holes} {symbols.functions}"
    members = symbols.in_packing_order()
    text = (
        environment()
        .get_template(f"{step.template}.cu.j2")
        .render(
            op=op,
            template=step.template,
            idx="i64" if plan.is_wide else "i32",
            members=members,
            functions=[{"name": name, "body": body} for name, body in symbols.functions.items()],
            is_gated=is_gated,
            uses_faults="gate" in symbols.members or "faults" in symbols.members,
            uses_math=calls_math(code),
            uses_search="Trail " in code,
            **step.settings,
            **holes,
        )
    )
    return Rendered(step, Source(text, tuple(step.tuning.items())), members)


@dataclass(frozen=True)
class _Context:
    symbols: Symbols
    step: Step
    names: Mapping[Node | Expr, str]

    @property
    def has_lanes(self) -> bool:
        return self.step.settings["VEC"] != 1

    def declare(self, accumulators: Sequence[Accumulator]) -> dict[Node, _Declared]:
        declared: dict[Node, _Declared] = {}
        for each in accumulators:
            node = each.node
            kind = node.mode.capitalize().replace("Argm", "ArgM")
            types = [each.value.dtype, *([node.dtype] if node.mode.startswith("arg") else [])]
            name = self.symbols.name(node, self.names.get(node, node.mode))
            declared[node] = _Declared(
                name,
                f"{kind}<{', '.join(map(c_type, types))}>",
                each.per_column and self.has_lanes,
                max(map(itemsize, types)),
            )
            if each.follows:
                declared[each.follows].followers.append(declared[node])
        return declared


def _accumulate(
    hole: Hole,
    accumulators: Sequence[Accumulator],
    per_lane: Callable[[Node], bool],
    first_line: str = "",
    also: Sequence[Effect] = (),
) -> dict[str, str]:
    """The code that adds a batch to the accumulators, and then the code for those that follow a maximum."""
    read = [part for each in accumulators for part in (each.value, each.mask)]
    hole.prepare(read + [part for each in also for part in each.formulas])
    loads = hole.take()
    additions: dict[bool, list[Effect]] = {False: list(also), True: []}
    for each in accumulators:
        formulas = (each.value, *([each.position] if each.node.mode.startswith("arg") else []))
        form = f"{hole.totals[each.node]}.add({', '.join(['{}'] * len(formulas))});"
        additions[each.follows is not None].append(Effect(form, formulas, per_lane(each.node), each.mask))
    accumulate = (f"{loads}\nkeep_loads_above();\n" if loads else "") + hole.run(additions[False], (), first_line)
    return {"accumulate": accumulate, "follow": hole.run(additions[True], (), "")}


def _map(kernel: Map, context: _Context) -> dict[str, Any]:
    hole = Hole(context.symbols, {kernel.column: "column[u]", WITHIN_ROW: "WITHIN_ROW"}, has_eager_lanes=True)
    length = context.step.sizes.get("row_length")
    by_row_length = "" if length is None else context.symbols.divisor(length, "row_length")
    return {"body": hole.run([], kernel.stores, ""), "by_row_length": by_row_length}


def _map2d(kernel: Tiled, context: _Context) -> dict[str, Any]:
    symbols, per_lane = context.symbols, context.step.settings["FILL_VEC"] != 1
    names = {tile: symbols.name(tile, tile.attr[0]) for tile in kernel.tiles}
    variables = {kernel.row: "row[u]", kernel.column: "column[u]", DOWN: "down[u]", ACROSS: "across[u]"}
    variables |= {_LIVE: "live[u]", **names}
    place = f"[down[u]{' + w' * per_lane}][across[u]]"
    fills = [Effect(f"{names[tile]}{place} = {{}};", (fill,), per_lane) for tile, fill in kernel.tiles.items()]
    # Without a branch for each item, the compiler merges the work that they share.
    stores = [replace(each, condition=_LIVE & each.condition) for each in kernel.stores]
    return {
        "tiles": [{"type": c_type(tile.dtype), "name": name} for tile, name in names.items()],
        "fill": Hole(symbols, variables, is_branch_free=True).run(fills, (), ""),
        "body": Hole(symbols, variables, has_eager_lanes=True, is_branch_free=True).run([], stores, ""),
        "by_tiles_across": symbols.divisor(context.step.sizes["tiles_across"], "tiles_across"),
    }


def _check(tests: Sequence[Test], context: _Context) -> dict[str, Any]:
    filled = []
    for test in tests:
        hole = Hole(context.symbols, {test.position: "position[u]"})
        hole.prepare([test.check], are_used=False)
        filled.append({"size": hole.text(test.size), "body": hole.take()})
    return {"tests": filled}


def _without_branches(kernel: Rows) -> Rows:
    """Computing a few elements in vain costs less than a branch, and lets later phases use its values again."""

    def or_zero(value: Expr, mask: Expr = TRUE) -> Expr:
        return apply("where", _LIVE & mask, value, const(0, value.dtype))

    accumulators = [
        replace(each, value=or_zero(each.value, each.mask), mask=TRUE)
        if each.node.mode == "sum"
        else replace(each, mask=_LIVE & each.mask)
        for each in kernel.accumulators
    ]
    stores = [
        replace(each, value=or_zero(each.value))
        if each.sums_rows
        else replace(each, condition=_LIVE & each.condition)
        if each.per_column
        else each
        for each in kernel.stores
    ]
    return replace(kernel, accumulators=accumulators, stores=stores)


def _worth_keeping(kernel: Rows, only_float64: bool) -> list[Expr]:
    """A costly value that a reduction and a store both need, as softmax's `exp`: the compiler would repeat it.

    It must take the place of the part of the row that it is made from, or the two together may spill.
    """
    reduced = on_device(each.value for each in kernel.accumulators)
    for value in reversed(reduced):
        if value.is_transcendental_call and (value.dtype == "float64" or not only_float64):
            reads = {each for each in on_device([value]) if each.op in ("load", "pack")}
            reads = {each for each in reads if kernel.column in each.variables}
            stored = walk((part for each in kernel.stores for part in each.formulas), stop={value}.__contains__)
            if reads and value in stored and reads.isdisjoint(stored):
                return [value]
    return []


def _rows(kernel: Rows, context: _Context) -> dict[str, Any]:
    declared = context.declare(kernel.accumulators)
    totals = {node: each.lane for node, each in declared.items()}
    phase_of: dict[Node, int] = {}
    for each in kernel.accumulators:
        earlier = [phase_of[part.attr] for part in walk([each.value, each.mask]) if part.op == "total"]
        phase_of[each.node] = phase_of[each.follows] if each.follows else max(earlier, default=-1) + 1

    variables = {kernel.row: "row", kernel.column: "column[u]", _LIVE: "live[u]"}
    is_branch_free = bool(context.step.settings["resident"] and not context.has_lanes) or kernel.inner is not ONE
    kernel = _without_branches(kernel) if is_branch_free else kernel

    def new_hole(kept: Sequence[Expr] = ()) -> Hole:
        return Hole(context.symbols, variables, totals, is_branch_free=is_branch_free, kept=kept)

    # Without branches the compiler merges repeats in float32, and single loads across rows need the registers more.
    shared = new_hole(_worth_keeping(kernel, is_branch_free or context.step.settings["SIDE"] != 1))
    hole_for_phase: Callable[[], Hole] = (lambda: shared) if context.step.settings["resident"] else new_hole
    phases: list[dict[str, Any]] = []
    for number in range(max(phase_of.values(), default=-1) + 1):
        own = [each for each in kernel.accumulators if phase_of[each.node] == number]
        code = _accumulate(hole_for_phase(), own, lambda node: context.has_lanes)
        phases.append({"accumulators": [declared[each.node] for each in own], **code})
    sums = {each: context.symbols.name((each, "sum"), "column_sum") for each in kernel.stores if each.sums_rows}
    additions = [Effect(f"{name}[u][w] += {{}};", (each.value,), True) for each, name in sums.items()]
    if (stores := [each for each in kernel.stores if each.per_column and not each.sums_rows]) or additions:
        phases.append({"accumulators": [], "accumulate": hole_for_phase().run(additions, stores, ""), "follow": ""})
    filled: dict[str, Any] = {
        "phases": phases,
        "per_row": shared.run([], [each for each in kernel.stores if not each.per_column]),
        "sums": [{"type": c_type(each.value.dtype), "name": name} for each, name in sums.items()],
    }
    if filled["per_row"]:
        wanted = [part for each in kernel.stores if not each.per_column for part in each.formulas]
        filled["expect_own"] = new_hole().run(_prefetches(replace(kernel, stores=[]), wanted, context.symbols))
    if sums:
        held = {each: Expr.make("var", (), each.value.dtype, (name, ZERO)) for each, name in sums.items()}
        stores = [replace(each, value=Expr.make("element", (held[each], LANE), each.value.dtype)) for each in sums]
        hole = Hole(context.symbols, variables | {held[each]: f"{name}[u]" for each, name in sums.items()})
        filled["store_sums"] = hole.run([], stores, "")
        filled["expect"] = new_hole().run(_prefetches(kernel, kernel.formulas(), context.symbols), (), "")
    return filled


def _prefetches(kernel: Kernel, formulas: Sequence[Expr], symbols: Symbols) -> list[Effect]:
    """For what `formulas` and adding stores read, at addresses that are known as soon as the row is."""
    reads = [each for each in on_device(formulas) if each.op in ("load", "pack") and each.args[-1] is TRUE]
    places = [(each.attr, each.args[0]) for each in reads]
    places += [(store.buffer, store.address) for store in kernel.stores if store.adds]
    return [
        Effect(f"prefetch(&{symbols.buffer(buffer)}[{{}}]);", tuple(rewrite([address], {LANE: ZERO}, {})), False)
        for buffer, address in dict.fromkeys(places)
        if kernel.row in address.variables and all(each.dtype == INDEX for each in on_device([address]))
    ]


def _state_alignment(declared: Mapping[Node, _Declared], width: int) -> int:
    """As wide as it can be without padding, which would be copied though nothing has written it."""
    size = sum(
        each.alignment * (2 if node.mode.startswith("arg") else 1) * (width if each.is_vector else 1)
        for node, each in declared.items()
    )
    return max(math.gcd(size, 16), *(each.alignment for each in declared.values()))


def _stores(kernel: Grouped, hole: Hole, column: str, after_loads: str = "") -> str:
    hole.prepare([part for each in kernel.stores for part in each.formulas])
    lines = [hole.take(), after_loads, hole.run([], [each for each in kernel.stores if each.per_column], "")]
    if per_row := [each for each in kernel.stores if not each.per_column]:
        lines.append(hole.run([], per_row, f"if ({column} > 0) continue;"))
    return "\n".join(filter(None, lines))


def _grouped(kernel: Grouped, context: _Context, row: str, first_line: str) -> dict[str, Any]:
    symbols = context.symbols
    declared = context.declare(kernel.accumulators)
    totals = {node: f"state.{each.lane}" for node, each in declared.items()}
    variables = {kernel.row: row, kernel.column: "column", kernel.entry: "entry[u]"}
    in_runs = context.step.settings.get("RUN", 1) != 1
    accumulate = Hole(symbols, variables, totals, may_give_up=True, pools_rows=isinstance(kernel, Segments))
    along_row = context.declare(kernel.finishing)
    totals = totals | {node: each.name for node, each in along_row.items()}
    hole = Hole(symbols, {kernel.row: "row[u]", kernel.column: "column[u]"}, totals)
    lines = []
    for each in kernel.finishing:
        name = along_row[each.node].name
        adding = _accumulate(hole, [each], lambda node: context.has_lanes)["accumulate"]
        lines += [f"{along_row[each.node].type} {name};", f"{name}.clear();", adding, f"merge_group({name});"]
    whole_rows = isinstance(kernel, Runs) and kernel.row_width is not None
    # One lane may overwrite what all of them read.
    lines.append(_stores(kernel, hole, "column[u]", "__syncwarp(group_lanes());" * whole_rows))
    return {
        "accumulators": list(declared.values()),
        **_accumulate(accumulate, kernel.accumulators, lambda node: declared[node].is_vector or in_runs, first_line),
        "may_give_up": accumulate.has_exits,
        "finish": "\n".join(lines),
        "state_alignment": _state_alignment(declared, int(context.step.settings["VEC"])),
        "whole_rows": whole_rows,
        "by_slices": symbols.divisor(context.step.sizes["slices"], "slices"),
    }


def _segments(kernel: Segments, context: _Context) -> dict[str, Any]:
    symbols = context.symbols
    symbols.provide("offset_count", kernel.offsets.segments)
    by_tile = symbols.divisor(context.step.sizes["tile"], "tile")
    return _grouped(kernel, context, "row", "") | {"start": start_function(symbols, kernel.offsets), "by_tile": by_tile}


def _runs(kernel: Runs, context: _Context) -> dict[str, Any]:
    by_vectors = context.symbols.divisor(kernel.columns // int(context.step.settings["VEC"]), "vectors")
    filled = _grouped(kernel, context, "row[u]", "enter_run(row[u]);")
    prefetches = _prefetches(kernel, replace(kernel, accumulators=[]).formulas(), context.symbols)
    expect = Hole(context.symbols, {kernel.row: "row", kernel.column: "column"}).run(prefetches)
    return filled | {"by_vectors": by_vectors, "expect": expect}


def _few(kernel: Runs, context: _Context) -> dict[str, Any]:
    sort, symbols = kernel.sort, context.symbols
    keys = Hole(symbols, {sort.entry: "entry[u]"}).run([Effect("keep({}, entry[u]);", (sort.key,), False)], (), "")
    payload = Hole(symbols, {sort.entry: "entry"}).run([Effect("return Key({});", (sort.payload,), False)])
    return _runs(kernel, context) | {"keys": keys, "payload": payload}


def _windows(kernel: Runs, context: _Context) -> dict[str, Any]:
    symbols, declared = context.symbols, context.declare(kernel.accumulators)

    def hole(variable: Expr, text: str, state: str) -> Hole:
        totals = {node: f"{state}.{each.name}" for node, each in declared.items()}
        return Hole(symbols, {variable: text, kernel.column: "column"}, totals)

    key = Effect("key[u] = {};", (kernel.sort.key,), False)
    return {
        "accumulators": list(declared.values()),
        **_accumulate(hole(kernel.entry, "entry[u]", "state[u]"), kernel.accumulators, lambda node: False, also=[key]),
        "finish": _stores(kernel, hole(kernel.row, "row[u]", "states[row[u] - low]"), "column"),
        "state_alignment": _state_alignment(declared, 1),
        **{
            f"by_{name}": symbols.divisor(context.step.sizes[name], name)
            for name in ("windows", "batch_rows")
            if name in context.step.sizes
        },
    }


def _sort(sort: Sort, context: _Context) -> dict[str, Any]:
    pair = Effect("pairs[u] = {{Key({}), Key({})}};", (sort.key, sort.payload), False)
    return {"pairs": Hole(context.symbols, {sort.entry: "entry[u]"}).run([pair], (), "")}


_HOLES: dict[str, Callable[[Any, _Context], dict[str, Any]]] = {
    "map": _map,
    "map2d": _map2d,
    "check": _check,
    "rows": _rows,
    "segments": _segments,
    "runs": _runs,
    "few": _few,
    "windows": _windows,
    "sort": _sort,
}
