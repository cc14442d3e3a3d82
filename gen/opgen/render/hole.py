"""Statements for a hole in a template.

A hole works on ITEMS items at once (`u`), each a vector of VEC lanes (`w`). Memory accesses go first,
in stages by what they depend on, so that all loads of a stage are in flight together. Everything else
is computed in the outermost loop that can hold it.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from opgen.dtypes import INDEX
from opgen.graph.dag import walk
from opgen.graph.expr import TRUE, Expr
from opgen.graph.node import Node
from opgen.plan.kernels import Store
from opgen.plan.memory import ACCUMULATED, Offsets
from opgen.plan.packs import LANE, WIDTH
from opgen.render import expressions
from opgen.render.symbols import Symbols, c_type

_STAGED = ("load", "pack", "check", "search")
_LONGEST_INLINE = 70


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Expr, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Effect:
    """A statement with `{}` for each formula; `condition` guards it."""

    form: str
    formulas: tuple[Expr, ...]
    per_lane: bool
    condition: Expr = TRUE


class Hole:
    def __init__(
        self,
        symbols: Symbols,
        variables: Mapping[Expr, str],
        totals: Mapping[Node, str] | None = None,
        may_give_up: bool = False,
        pools_rows: bool = False,
        is_branch_free: bool = False,
        has_eager_lanes: bool = False,
        kept: Collection[Expr] = (),
    ) -> None:
        """`variables` gives each loop variable's text; those that end in `[u]` differ between items.

        With `may_give_up`, code that is not CAREFUL returns false at a failed check, so what follows needs no guards.
        With `pools_rows`, vectors at a checked index are read as rows of a table.
        With `is_branch_free`, the statements also run for items that are not live, and must test for that themselves.
        With `has_eager_lanes`, a choice for a single element computes both sides, which costs less than a branch.
        Values in `kept` differ between items, and stay in registers for the loops after the one that computes them.
        """
        self.may_give_up = may_give_up
        self.has_exits = False  # whether any of the code so far may give up
        self.pools_rows = pools_rows
        self.is_branch_free = is_branch_free
        self.has_eager_lanes = has_eager_lanes
        self.kept = kept
        self.symbols = symbols
        self.totals = totals or {}
        variables = {each: text for each, text in variables.items() if each.op == "var"}
        self.item_variables = frozenset(each for each, text in variables.items() if text.endswith("[u]"))
        self.outer = _Scope(known={**variables, LANE: "idx(w)" if symbols.is_wide else "w", WIDTH: "VEC"})
        self.scopes = {"outer": self.outer}
        self.uses: Counter[Expr] = Counter()

    def run(self, effects: Sequence[Effect], stores: Sequence[Store] = (), per_item: str | None = None) -> str:
        """The statements, for each live item if `per_item` is given; it is then each item's first line."""
        roots = [each for effect in effects for each in (*effect.formulas, effect.condition)]
        roots += [each for store in stores for each in store.formulas]
        self.prepare(roots)
        heading = "FOR(u, ITEMS)" if self.is_branch_free else "FOR(u, ITEMS) if (live[u])"
        with self._loop("item", heading) if per_item is not None else contextlib.nullcontext():
            scope = self._innermost()
            scope.lines += [per_item] if per_item else []
            self._effects(effects, stores)
        return self.take()

    def take(self) -> str:
        lines, self.outer.lines = self.outer.lines, []
        return "\n".join(lines)

    def prepare(self, roots: Sequence[Expr], are_used: bool = True) -> None:
        """Emits the memory accesses that `roots` need."""
        order = walk(roots, stop=lambda each: each.on_host or each in self.outer.known or each.op in ACCUMULATED)
        order = [each for each in order if not each.on_host and each not in self.outer.known]
        self.uses = Counter([*(roots if are_used else ()), *(arg for each in order for arg in each.args)])
        depth: dict[Expr, int] = {}
        stages: dict[tuple[int, bool], list[Expr]] = {}
        for each in order:
            depth[each] = max((depth.get(arg, 0) for arg in each.args), default=0) + (each.op in _STAGED)
            if each.op in _STAGED:
                stages.setdefault((depth[each], self._varies_by_item(each)), []).append(each)
        for (_, per_item), accesses in sorted(stages.items()):
            self._stage(accesses, per_item)

    def text(self, root: Expr) -> str:
        def is_leaf(each: Expr) -> bool:
            return each.on_host or each.op in ACCUMULATED or any(each in s.known for s in self.scopes.values())

        order = walk([root], stop=is_leaf)
        # A sum writes out its own terms.
        needed = {root, *(arg for each in order if each.op != "sum" for arg in each.args)}
        for each in order:
            if not is_leaf(each) and (each.op != "product" or each in needed):
                self._define(each)
        return self._known(root)

    def _known(self, expr: Expr) -> str:
        if expr.op == "const":
            return expressions.literal(expr.attr, expr.dtype)
        if expr.on_host:
            return self.symbols.scalar(expr)
        if expr.op == "total":
            return f"{self.totals[expr.attr]}.result"
        if expr.op == "reference":
            return f"{self.totals[expr.attr]}.reference()"
        return next(scope.known[expr] for scope in self.scopes.values() if expr in scope.known)

    def _varies_by_item(self, expr: Expr) -> bool:
        return not self.item_variables.isdisjoint(expr.variables)

    def _innermost(self) -> _Scope:
        return next(reversed(self.scopes.values()))

    @contextlib.contextmanager
    def _loop(self, level: str, heading: str) -> Iterator[None]:
        parent = self._innermost()
        scope = self.scopes[level] = _Scope()
        yield
        del self.scopes[level]
        if len(scope.lines) == 1 and len(heading + scope.lines[0]) < 100:
            parent.lines.append(f"{heading} {scope.lines[0]}")
        elif scope.lines:
            parent.lines += [heading + " {", *(f"  {line}" for line in scope.lines), "}"]

    def _define(self, expr: Expr) -> None:
        level = "lane" if LANE in expr.variables else "item" if self._varies_by_item(expr) else "outer"
        scope = self.scopes[level]
        text = self._formula(expr)
        label = self.symbols.labels.get(expr)
        if expr in self.kept:
            name, per_lane = self.symbols.name(expr, label or "kept"), level == "lane"
            self.outer.lines.append(f"{c_type(expr.dtype)} {name}[ITEMS]{'[VEC]' * per_lane} = {{}};")
            place = self.outer.known[expr] = f"{name}[u]{'[w]' * per_lane}"
            scope.lines.append(f"{place} = {text};")
            return
        is_trivial = expr.op in ("const", "bounded", "element") or (
            expressions.operand(text) == text and len(text) < 30
        )
        is_shared = self.uses[expr] > 1 or (label and expr.op != "const")
        # The compiler does not move a costly function out of a branch, nor merge repeats of a float64 one.
        is_outside = self.is_branch_free or scope is not self._innermost()
        is_hoisted = is_outside and expr.is_costly_call
        if is_hoisted or (is_shared and not is_trivial) or len(text) > _LONGEST_INLINE:
            name = self.symbols.name(expr, label or ("at" if expr.dtype == INDEX else "t"))
            scope.lines.append(f"const {c_type(expr.dtype)} {name} = {text};")
            text = name
        scope.known[expr] = text

    def _formula(self, expr: Expr) -> str:
        op, args = expr.op, expr.args
        if op == "const":
            return self._known(expr)
        if op == "cast":
            source = self.symbols.scalar(args[0], False) if args[0].on_host else self._known(args[0])
            is_wide_already = args[0].on_host and (args[0].dtype, expr.dtype) == (INDEX, "int64")
            return source if is_wide_already else expressions.conversion(source, args[0].dtype, expr.dtype)
        if op == "quotient":
            dividend = self._known(args[0])
            if args[1].op == "const":
                return f"{expressions.operand(dividend)} / {args[1].attr}"
            return f"quotient(idx({dividend}), {self.symbols.divisor(args[1])})"
        if op == "bounded":
            return f"idx({self.symbols.scalar(args[0], False)})" if args[0].on_host else self._known(args[0])
        if op == "refused":
            return f"is_pending({self.symbols.faults('gate')})"
        if op == "element":
            return f"{self._known(args[0])}[{'w' if args[1] is LANE else self._known(args[1])}]"
        if op in ("sum", "product"):
            return expressions.polynomial(expr, self._known)
        is_eager = self.has_eager_lanes and LANE in expr.variables and not args[0].on_host
        return expressions.function(expr, list(map(self._known, args)), is_eager)

    def _stage(self, accesses: Sequence[Expr], per_item: bool) -> None:
        places = {}
        checks = []
        for each in accesses:
            source = each.attr.name.partition("#")[0] if each.op in ("load", "pack") else ""
            hint = f"{source}_in" if source else {"check": "valid", "search": "segment"}[each.op]
            name = self.symbols.name(each, hint)
            per_lane = LANE in each.variables
            kind = f"Pack<{c_type(each.dtype)}, {self.text(each.args[1])}>" if each.op == "pack" else c_type(each.dtype)
            unused = "[[maybe_unused]] " if each.op == "check" and self.uses[each] == 0 else ""
            self.outer.lines.append(f"{unused}{kind} {name}{'[ITEMS]' * per_item}{'[VEC]' * per_lane};")
            if each.op == "search":
                self.outer.lines.append(f"Trail {self.symbols.name((each, 'trail'), 'trail')} = {{}};")
            checks += [f"all_true({name})"] * (each.op == "check" and self.may_give_up)
            places[each] = f"{name}{'[u]' * per_item}{'[w]' * per_lane}"
        with self._loop("item", "FOR(u, ITEMS)") if per_item else contextlib.nullcontext():
            self._by_lane([(LANE in each.variables, partial(self._access, each, places[each])) for each in accesses])
        self.outer.known |= places
        if checks:
            self.has_exits = True
            self.outer.lines.append(f"if (!CAREFUL && !({' && '.join(checks)})) return false;")

    def _by_lane(self, statements: Sequence[tuple[bool, Callable[[], str]]]) -> None:
        """Emits the statements that run once, and then those that run for each lane."""
        for in_loop in (False, True):
            with self._loop("lane", "FOR(w, VEC)") if in_loop else contextlib.nullcontext():
                for per_lane, statement in statements:
                    if per_lane == in_loop:
                        line = statement()
                        self._innermost().lines.append(line)

    def _access(self, expr: Expr, place: str) -> str:
        symbols = self.symbols
        if expr.op == "search":
            offsets = expr.attr
            sizes = ", ".join(map(self.text, (expr.args[0], offsets.segments, offsets.entries)))
            sizes += f", {symbols.name((expr, 'trail'), 'trail')}"
            search = "segment_near" if LANE in expr.variables else "segment_of"
            return f"{place} = {search}({sizes}, [&](idx s) {{ return {start_function(symbols, offsets)}(s); }});"
        *operands, guard = expr.args
        texts = list(map(self.text, operands))
        wanted = [] if guard is TRUE else [self.text(guard)]
        if expr.op == "check":
            # An item that is not live reads an element that an in-place update may have changed.
            if self._varies_by_item(expr):
                wanted = [" && ".join(["live[u]", *map(expressions.operand, wanted)])]
            arguments = [symbols.faults(), symbols.check_number(expr.attr), *texts, *wanted]
            return f"{place} = check{'<CAREFUL>' * self.may_give_up}({', '.join(arguments)});"
        buffer = symbols.buffer(expr.attr)
        if expr.op == "pack":
            is_table = self.pools_rows and any(each.op == "bounded" for each in walk(operands))
            arguments = [f"{buffer} + {expressions.operand(texts[0])}", *wanted]
            return f"{place}.{'look_up' if is_table else 'load'}({', '.join(arguments)});"
        if wanted:
            invalid = f"invalid<{c_type(expr.dtype)}>()"
            return f"{place} = {expressions.operand(wanted[0])} ? {buffer}[{texts[0]}] : {invalid};"
        return f"{place} = {buffer}[{texts[0]}];"

    def _effects(self, effects: Sequence[Effect], stores: Sequence[Store]) -> None:
        packs = {
            store: self.symbols.name(store, f"{store.buffer.name.partition('#')[0]}_out")
            for store in stores
            if store.packed
        }
        effects = list(effects)
        for store in stores:
            if store.packed:
                self._innermost().lines.append(f"Pack<{c_type(store.value.dtype)}, VEC> {packs[store]};")
                effects.append(Effect(packs[store] + ".set(w, {});", (store.value,), True))
            else:
                buffer = self.symbols.buffer(store.buffer)
                form = f"add_into(&{buffer}[{{}}], {{}});" if store.adds else buffer + "[{}] = {};"
                form = self._gate(store) + form
                per_lane = any(LANE in each.variables for each in store.formulas)
                effects.append(Effect(form, (store.address, store.value), per_lane, store.condition))
        self._by_lane([(each.per_lane, partial(self._effect, each)) for each in effects])
        for store, pack in packs.items():
            to = f"{self.symbols.buffer(store.buffer)} + {expressions.operand(self.text(store.address))}"
            statement = (
                f"add_into({to}, {pack});"
                if store.adds
                else f"{pack}.{'stream' if store.buffer.is_result else 'store'}({to});"
            )
            line = self._conditional(store.condition, self._gate(store) + statement)
            self._innermost().lines.append(line)

    def _gate(self, store: Store) -> str:
        return f"if (!is_pending({self.symbols.faults('gate')})) " if store.buffer in self.symbols.gated else ""

    def _effect(self, effect: Effect) -> str:
        return self._conditional(effect.condition, effect.form.format(*map(self.text, effect.formulas)))

    def _conditional(self, condition: Expr, statement: str) -> str:
        return statement if condition is TRUE else f"if ({self.text(condition)}) {statement}"


def start_function(symbols: Symbols, offsets: Offsets) -> str:
    """The name of a member function that gives a segment's start."""
    name = symbols.name(offsets, "start_of")
    if name not in symbols.functions:
        hole = Hole(symbols, {offsets.segment: "segment"})
        symbols.functions[name] = hole.run([Effect("return {};", (offsets.start,), False)])
    return name
