"""Finds, in a compiled kernel, reads of a register whose load has not been waited for.

The card does not stall on its own. A slow instruction names one of six counters, and the assembler must make a later
one wait for it. NVRTC 13.0 has left such a wait out, which gives wrong results now and then. No sanitizer sees it.
"""

import itertools
import re
import subprocess
from typing import NamedTuple

NO_COUNTER = 7


class Instruction(NamedTuple):
    predicate: str
    text: str
    counter: int  # that its result raises
    waits: int  # a bit for each counter


def disassembled(nvdisasm, path):
    """The instructions, and the positions of the labels."""
    listing = subprocess.run([nvdisasm, "-c", "-hex", path], capture_output=True, text=True, check=True).stdout
    code, labels = [], {}
    for line, second_half in itertools.pairwise(listing.splitlines()):
        if found := re.match(r"\s+/\*\w+\*/\s+(@\S+)?\s*(.*?)\s*;\s+/\* 0x", line):
            control = int(re.search(r"0x(\w+)", second_half)[1], 16) >> 41
            code.append(Instruction(found[1] or "", found[2], control >> 5 & 7, control >> 11 & 63))
        elif line.endswith(":"):
            labels[line[:-1]] = len(code)
    return code, labels


def _registers(each):
    """Those that it loads, and those that it reads."""
    named = [int(number) for number in re.findall(r"\bR(\d+)\b", each.text)]
    if each.counter == NO_COUNTER or not re.match(r"(?!FCHK)\S+ (P\w, )?R\d", each.text):
        return (), named
    name = each.text.split()[0]
    return range(named[0], named[0] + (4 if ".128" in name else 2 if ".64" in name else 1)), named[1:]


def _successors(at, each, labels):
    ends = re.match(r"(EXIT|RET|BRA `)", each.text) and not each.predicate
    jumps = [labels[re.search(r"`\((.*)\)", each.text)[1]]] if each.text.startswith("BRA") else []
    return jumps if ends else [at + 1, *jumps]


def _exclude_each_other(a, b):
    return a.predicate != b.predicate and a.predicate.lstrip("@!") == b.predicate.lstrip("@!")


def early_reads(code, labels):
    in_flight, waiting, found = {0: set()}, [0], set()
    while waiting:
        each = code[at := waiting.pop()]
        loaded, read = _registers(each)
        pending = {(register, load) for register, load in in_flight[at] if not each.waits >> load.counter & 1}
        found |= {(load.text, each.text) for r, load in pending if r in read and not _exclude_each_other(load, each)}
        pending |= {(register, each) for register in loaded}
        for following in _successors(at, each, labels):
            if following < len(code) and not (following in in_flight and pending <= in_flight[following]):
                in_flight[following] = in_flight.get(following, set()) | pending
                waiting.append(following)
    return found
