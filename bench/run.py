"""Checks and then times opgen beside its peers: `python bench/run.py [SUITE ...]`.

Workers make inputs, compile and check side by side. They then take turns, each with the card to itself.
"""

import argparse
import contextlib
import dataclasses
import gc
import itertools
import json
import multiprocessing
import os
import queue
import re
import sys
import time
import traceback
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config

import dense
import lookups
import opgen
import report
import timing
import training
from inputs import ON_GPU
from races import OURS, Call, Case, Race
from report import Result

SUITES = {
    "lookups": lookups.fixed,
    "growth": lookups.growth,
    "lookup-sweep": lookups.sweep,
    "dense": dense.fixed,
    "fusions": dense.fusions,
    "dense-sweep": dense.sweep,
    "training": training.fixed,
}
WIPING_SECONDS = 0.3
type Earlier = dict[tuple[str, str, str], Result]


def timed(case: Case, race: Race, earlier: Earlier, peer_times: dict[Call, float], seconds: float) -> Result:
    """`peer_times` grows, since a case's races may share their peers."""
    with opgen.deferred_checks():
        ours = {name: timing.microseconds(call, seconds) for name, call in race.ours.items()}
    if case.targets:
        ours[report.CHECKED] = timing.microseconds(race.ours[OURS], seconds)
    peer_times |= {call: timing.microseconds(call, seconds) for call in race.peers.values() if call not in peer_times}
    peers = {name: peer_times[call] for name, call in race.peers.items()}
    peaks = {
        name: timing.peak_bytes(call) for name, call in (race.ours | race.peers).items() if name in (OURS, "eager")
    }
    if not peers:
        old = earlier[case.group, case.name, race.name]
        peers, peaks = old.peers, old.peak_bytes | peaks
    floor = race.fewest_bytes / timing.MEMORY_RATE * 1e6
    return Result(case.group, case.name, race.name, floor, case.targets.get(race.name), ours, peers, peaks)


def all_timed(case: Case, races: Sequence[Race], earlier: Earlier, seconds: float) -> list[Result]:
    peer_times: dict[Call, float] = {}
    results = [timed(case, race, earlier, peer_times, seconds) for race in races]
    for each in results:
        print(f"{each.time:8.0f} us against {each.best_peer:6.0f}: {each.group}, {each.case}, {each.race}", flush=True)
    return results


def free_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()


def work(cases: Sequence[Case | None], options: Any, earlier: Earlier, barrier: Any, card: Any, found: Any) -> None:
    torch.set_num_threads(1)
    gc.freeze()
    warnings.filterwarnings("ignore", module="torch")
    known = {key[:2] for key in earlier}

    def in_turns(cases: Sequence[Case | None], with_peers: bool) -> Iterator[tuple[Case, list[Race]]]:
        for case in cases:
            races: list[Race] = []
            try:
                if case:
                    torch.manual_seed(options.seed + zlib.crc32(case.name.encode()))
                    races += case.races(with_peers and (case.group, case.name) not in known)
                    timing.synchronize()
                    free_memory()
            except Exception:
                found.put(f"{case.name if case else ''}: {traceback.format_exc(-3)}")
            barrier.wait()
            if case and races:
                # The driver wipes freed memory in the background, which would slow the first loops.
                time.sleep(WIPING_SECONDS * ON_GPU)
                with card:
                    yield case, races
            barrier.wait()
            races.clear()
            free_memory()

    results = []
    for case, races in in_turns(cases, True):
        try:
            results += all_timed(case, races, earlier, options.seconds)
        except torch.OutOfMemoryError:
            found.put(f"{case.name}: out of memory; use fewer workers")
    # Last of all, since a process that has been profiled launches more slowly.
    gaps = {each.key: each for each in results if options.profile and ON_GPU and each.needs_work}
    slow = [case if case and any(key[:2] == (case.group, case.name) for key in gaps) else None for case in cases]
    for case, races in in_turns(slow, False):
        for race in races:
            if result := gaps.get((case.group, case.name, race.name)):
                with opgen.deferred_checks():
                    result.kernels = timing.kernel_times(race.ours[OURS])
    found.put(results)


def run(cases: Sequence[Case], options: Any, earlier: Earlier) -> tuple[list[Result], list[str]]:
    """The results, and what went wrong."""
    context, count = multiprocessing.get_context("fork"), min(options.workers, len(cases))
    shared = context.Barrier(count), context.Lock(), context.Queue()
    # A round lasts as long as its slowest case, so those that compile share theirs.
    padded = [*sorted(cases, key=lambda case: case.compiles), *[None] * (-len(cases) % count)]
    workers = [context.Process(target=work, args=(padded[at::count], options, earlier, *shared)) for at in range(count)]
    for worker in workers:
        worker.start()
    finished: list[list[Result]] = []
    failures: list[str] = []
    while len(finished) < count:
        if any(worker.exitcode for worker in workers):
            for worker in workers:
                worker.kill()
            raise SystemExit("\n".join([*failures, "a worker died"]))
        with contextlib.suppress(queue.Empty):
            message = shared[2].get(timeout=1)
            (failures if isinstance(message, str) else finished).append(message)
    order = [(case.group, case.name) for case in cases]
    return sorted(itertools.chain(*finished), key=lambda each: order.index(each.key[:2])), failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default all")
    parser.add_argument("--only", default="", help="a regular expression that a case's group and name must match")
    parser.add_argument("--seed", type=int, default=0, help="of the sweeps and of all inputs")
    parser.add_argument("--largest", type=int, default=2**27, help="the most elements in a sweep's array")
    parser.add_argument("--peers", type=Path, help="an earlier results.json, whose peers' times are used again")
    parser.add_argument("--seconds", type=float, default=0.015, help="the shortest timed loop")
    parser.add_argument("--profile", action="store_true", help="add each kernel's time to cases that fall short")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    cases = [case for suite in options.suites or SUITES for case in SUITES[suite](options.seed, options.largest)]
    if not (cases := [case for case in cases if re.search(options.only, f"{case.group} {case.name}")]):
        parser.error("no case matches")
    stored = json.loads(options.peers.read_text())["results"] if options.peers else []
    earlier = {each.key: each for each in (Result(**fields) for fields in stored)}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # A compiled backward pass must leave its saved tensors whole, to be run again.
    torch._functorch.config.donated_buffer = False

    results, failures = run(cases, options, earlier)
    card = torch.cuda.get_device_name() if ON_GPU else "CPU"
    about = {"card": card, "torch": torch.__version__, "seed": options.seed, "failures": failures}
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps(about | {"results": list(map(dataclasses.asdict, results))}))
    lines = [f"{card}, PyTorch {torch.__version__}, seed {options.seed}. Times are microseconds.\n"]
    lines += report.summary(results)
    (options.out / "results.md").write_text("\n".join([*lines, *report.table(results), ""]))
    if results:
        report.chart(results, f"opgen's speed-up over the best framework, {card}", options.out / "speed.png")
    print(*failures, *lines, f"\nThe table, chart and JSON are in {options.out}.", sep="\n")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
