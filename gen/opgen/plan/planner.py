"""From the nodes that a call wants to the steps that produce them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opgen.graph import expr
from opgen.graph.assumptions import holds
from opgen.graph.dag import walk
from opgen.graph.expr import Expr
from opgen.graph.lookups import cannot_fail
from opgen.graph.node import Check, Input, Node
from opgen.plan import aliasing, staging
from opgen.plan.column_sums import with_column_sums
from opgen.plan.fusion import Fusion, Target, nodes_under
from opgen.plan.kernels import Kernel, Map, Rows, Runs, Segments, Sort, Test
from opgen.plan.lower import Lowering
from opgen.plan.memory import Buffer, Storage, on_device
from opgen.plan.orders import agreed_orders, reducing_in_order
from opgen.plan.patterns.map import check_blocks, schedule_checks, schedule_map
from opgen.plan.patterns.map2d import schedule_map2d
from opgen.plan.patterns.rows import schedule_rows
from opgen.plan.patterns.runs import schedule_few, schedule_runs
from opgen.plan.patterns.segments import schedule_segments
from opgen.plan.patterns.sort import schedule_sort
from opgen.plan.patterns.step import Step, Workspace
from opgen.plan.patterns.windows import schedule_windows, suits_windows

# Half of what 32 bits hold, which leaves room for the sums that addresses are made of.
NARROW_LIMIT = 2**30


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    scratch: dict[Buffer, Expr]  # sizes in bytes
    checks: list[Check]
    # Enough of the check step for what the other kernels do not check themselves, which is all a deferred call needs.
    deferred_check_blocks: Expr
    is_wide: bool  # whether addresses need 64 bits
    labels: dict[Expr, str]


def plan(
    targets: Sequence[Target],
    stored: Mapping[Node, Storage],
    labels: dict[Node | Expr, str],
    overlaps: aliasing.Overlaps,
    may_turn: bool = True,
) -> Plan:
    """`stored` has the nodes that are in memory already, the inputs among them."""
    nodes = nodes_under(targets, stored)
    checks = sorted((n for n in nodes if n.op == "check" and not n.is_empty), key=lambda n: n.attr.kind == "index")
    fallible = [check for check in checks if not cannot_fail(check, stored)]
    repeated, written_out = staging.repeated(nodes, stored), staging.short_sums(nodes, stored)
    reduced_again = staging.reduced_again(nodes, stored, written_out)
    copied: list[Node] = []
    scattered: list[Node] = []
    staged = False
    while True:
        fusion = Fusion(Lowering(dict(stored), labels, written_out))
        fusion.copy([*copied, *repeated])
        tests = fusion.tests(fallible)
        before_checks = len(fusion.kernels)
        rest = fusion.copy([*scattered, *reduced_again], targets)
        fusion.compute(_staged(fusion, rest) if staged else rest)
        workspace = Workspace(fusion.scratch, fusion.lower.labels)
        early, late = fusion.kernels[:before_checks], with_column_sums(fusion.kernels[before_checks:], workspace)
        kernels = early + late
        if not copied and not scattered:
            copied += staging.read_across(kernels, nodes, stored)
            # No copy is needed where the reductions can follow their operands, and a map transposes after them.
            if copied and may_turn and (orders := agreed_orders(stored[node] for node in nodes if node in stored)):
                return plan(reducing_in_order(targets, stored, orders, labels), stored, labels, overlaps, False)
            copied += staging.gathered_at_random(kernels, stored, written_out)
            # An update of some rows needs its scatter in its own kernel.
            scattered += [] if any(each.condition for each in targets) else staging.written_across(kernels)
            if copied or scattered:
                continue
        if staged or aliasing.is_safe(fusion.kernels, overlaps):
            break
        staged = True
    extents = {node.size for node in nodes} | {
        each.span for each in (*(stored[n] for n in nodes if n in stored), *(target.storage for target in targets))
    }
    fits = expr.all_of(extent < NARROW_LIMIT for extent in sorted(extents, key=lambda extent: extent.digest))
    return Plan(
        steps=_schedule([*early, tuple(tests), *late], workspace),
        scratch=fusion.scratch,
        checks=list(dict.fromkeys(check.attr for check in checks)),
        deferred_check_blocks=check_blocks(each.size for each in _left_unchecked(fusion, targets, fallible)),
        is_wide=not holds(fits),
        labels=workspace.labels,
    )


def _staged(fusion: Fusion, targets: Sequence[Target]) -> list[Target]:
    """Computes the targets into scratch memory, and gives the copies that remain to be done."""
    stages = []

    def staged(node: Node, dtype: str) -> Node:
        storage = fusion.new_scratch(node, dtype)
        copy = Node.make("input", (), node.shape, dtype, Input(storage.buffer.name))
        fusion.lower.stored[copy] = storage
        stages.append(Target(node, storage))
        return copy

    copies = [
        replace(
            each,
            node=staged(each.node, each.node.dtype if each.adds else each.storage.buffer.dtype),
            condition=each.condition and staged(each.condition, "bool"),
        )
        for each in targets
    ]
    fusion.compute(stages)
    return copies


def _operands_read_whole(node: Node) -> Sequence[Node]:
    """Those of which kernels evaluate every element, if they do so for `node`."""
    if node.is_empty or node.op in ("slice", "segment_ids"):
        return ()
    if node.op == "segment":
        has_tail = node.shape[0] is not node.args[2].size
        return node.args[2:3] if has_tail else node.args[:3]
    if node.op == "scatter":
        # A sort leaves out the entries that are masked or invalid.
        drops = node.args[1].op != "fill" or node.args[2].op not in ("fill", "check")
        return node.args[2:] if drops else node.args
    return node.args[1:] if node.op == "lookup" else node.args


def _left_unchecked(fusion: Fusion, targets: Sequence[Target], checks: Sequence[Node]) -> list[Node]:
    formulas = [each for kernel in fusion.kernels for each in kernel.all_formulas()]
    evaluated = {each.attr for each in on_device(formulas) if each.op == "check"}
    read_whole = {target.node for target in targets}
    for node in reversed(walk(read_whole)):
        # A term of a written-out sum may fold away, check and all.
        if node in read_whole and node not in fusion.lower.written_out:
            read_whole.update(_operands_read_whole(node))
    return [check for check in checks if check not in read_whole or check.attr not in evaluated]


def _schedule(work: Sequence[Kernel | tuple[Test, ...]], workspace: Workspace) -> list[Step]:
    steps: list[Step] = []

    @functools.cache
    def sorted_by(sort: Sort) -> Step:
        steps.append(schedule_sort(sort, workspace))
        return steps[-1]

    for kernel in work:
        match kernel:
            case tuple():
                steps += [schedule_checks(kernel)] if kernel else []
            case Map():
                steps += schedule_map2d(kernel, workspace) or schedule_map(kernel, workspace)
            case Rows():
                steps += schedule_rows(kernel, workspace)
            case Segments():
                steps += schedule_segments(kernel, workspace)
            case Runs() if suits_windows(kernel):
                steps += schedule_windows(kernel, sorted_by)
            case Runs() if few := schedule_few(kernel, workspace):
                steps += few
            case Runs():
                steps += schedule_runs(kernel, sorted_by(kernel.sort), workspace)
    return steps
