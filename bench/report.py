"""Results as a table, a summary and a chart."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from races import OURS, OURS_ON_CUPY

CHECKED = "opgen, default checks"
CHARTED = ("embedding", "embedding_bag")


@dataclass
class Result:
    """Times are microseconds."""

    group: str
    case: str
    race: str
    floor: float
    target: float | None
    ours: dict[str, float]
    peers: dict[str, float]
    peak_bytes: dict[str, int]
    kernels: dict[str, float] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.group, self.case, self.race

    @property
    def time(self) -> float:
        return self.ours[OURS]

    @property
    def best_peer(self) -> float:
        return min(self.peers.values())

    @property
    def is_behind(self) -> bool:
        return self.time > max(1.1 * self.best_peer, self.best_peer + 5)

    @property
    def needs_work(self) -> bool:
        return self.is_behind or self.time > (1.03 * self.target if self.target else 1.25 * self.floor + 30)


def table(results: Sequence[Result]) -> Iterator[str]:
    columns = "Case", "opgen", "On CuPy", "Default checks", "Target", "Floor", "Eager", "Best peer", "Speed-up"
    columns += "Over floor", "Peak MB", "Eager's MB"
    for (group, race), rows in _grouped(results):
        yield from (
            f"\n### {group}, {race}\n",
            f"| {' | '.join(columns)} |",
            "|---" + "|--:" * (len(columns) - 1) + "|",
        )
        for row in rows:
            times = (
                row.time,
                row.ours.get(OURS_ON_CUPY),
                row.ours.get(CHECKED),
                row.target,
                row.floor,
                row.peers["eager"],
            )
            cells = [row.case, *("" if each is None else f"{each:.{int(each < 100)}f}" for each in times)]
            cells += (
                f"{row.best_peer:.0f} {min(row.peers, key=row.peers.__getitem__)}",
                f"{row.best_peer / row.time:.2f}",
            )
            cells += (f"{row.time / row.floor:.2f}" if row.floor >= 1 else "",)
            cells += (f"{row.peak_bytes.get(each, 0) / 1e6:.0f}" for each in (OURS, "eager"))
            yield f"| {' | '.join(cells)} |"


def _grouped(results: Sequence[Result]) -> Iterator[tuple[tuple[str, str], list[Result]]]:
    for key in dict.fromkeys((each.group, each.race) for each in results):
        yield key, [each for each in results if (each.group, each.race) == key]


def summary(results: Sequence[Result]) -> Iterator[str]:
    mean = statistics.geometric_mean
    yield "| Cases | Count | Over eager | Over best peer | Behind it | Time over target (worst) | Floor's rate |"
    yield "|---" + "|--:" * 6 + "|"
    for (group, race), rows in _grouped(results):
        targets = [each.time / each.target for each in rows if each.target]
        rates = [each.floor / each.time for each in rows if each.floor >= 30]
        cells = [
            f"{group}, {race}",
            len(rows),
            f"{mean(each.peers['eager'] / each.time for each in rows):.2f}x",
            f"{mean(each.best_peer / each.time for each in rows):.2f}x",
            sum(each.is_behind for each in rows),
            f"{mean(targets):.2f} ({max(targets):.2f})" if targets else "",
            f"{statistics.median(rates):.0%}" if rates else "",
        ]
        yield f"| {' | '.join(map(str, cells))} |"


def chart(results: Sequence[Result], title: str, path: Path) -> None:
    """Speed-ups over the best peer: of the lookups and bags if they were run, or else of the first groups."""
    groups = list(_grouped([each for each in results if each.group in CHARTED] or results))[:4]
    figure = Figure((12, 1 + 0.3 * max(len(rows) for _, rows in groups) * -(-len(groups) // 2)), layout="constrained")
    figure.suptitle(title)
    axes = figure.subplots(-(-len(groups) // 2), min(2, len(groups)), squeeze=False, sharex=True).flat
    for plot, group in itertools.zip_longest(axes, groups):
        if group is None:
            plot.remove()
            continue
        names, rows = group
        ratios = [each.best_peer / each.time for each in rows]
        bars = plot.barh([each.case for each in rows], [each - 1 for each in ratios], left=1, color="#2a78b5")
        plot.bar_label(bars, [f"{each:.1f}x" for each in ratios], padding=3)
        plot.axvline(1, color="black", linewidth=0.8)
        plot.set(title=", ".join(names), xscale="log")
        plot.xaxis.set_major_formatter("{x:g}x")
        plot.margins(x=0.15)
        plot.invert_yaxis()
        plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
