"""The names in one CUDA source, and the arguments that its formulas turn out to need."""

import functools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from opgen import dtypes, resources
from opgen.dtypes import INDEX
from opgen.graph.assumptions import depends_on_floats
from opgen.graph.expr import Expr, computed
from opgen.graph.node import Check
from opgen.plan.memory import Buffer

_CPP_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    compl concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
    int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch template
    this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile
    wchar_t while xor xor_eq linux unix warpSize offsetof va_list va_start va_arg va_end va_copy host errno
"""
# What the holes' own statements use.
_HOLE_WORDS = "u w faults gate first_check"


@functools.cache
def _reserved(template: str) -> frozenset[str]:
    """Every name that a spec's name could collide with, read from the templates themselves."""

    def code(*patterns: str) -> str:
        text = "".join(path.read_text("utf-8") for each in patterns for path in resources.TEMPLATES.glob(each))
        return re.sub(r"//.*|\{%.*?%\}|\{\{.*?\}\}|\.\w+", " ", text)

    own = re.findall(r"[A-Za-z]\w*", code(f"{template}.cu.j2", "kernel.cu.j2", "shared/*.j2"))
    declared = r"(?:struct|using|define|UNARY\(|BINARY\()\s*(\w+)|(\w+)(?=[(<])"
    shared = [name for pair in re.findall(declared, code("shared/*.cuh", "host.h")) for name in pair]
    return frozenset([*own, *shared, *_CPP_WORDS.split(), *_HOLE_WORDS.split()])


@functools.cache
def _math_functions() -> frozenset[str]:
    return frozenset(re.findall(r"DEVICE \w+ (\w+)\(", (resources.TEMPLATES / "shared/math.cuh").read_text("utf-8")))


def calls_math(code: str) -> bool:
    return not _math_functions().isdisjoint(re.findall(r"\w+", code))


def c_type(dtype: str) -> str:
    if dtype not in dtypes.ALL:
        return "idx" if dtype == INDEX else dtype
    return dtype.replace("float", "f").replace("uint", "u").replace("int", "i")


def divisor_bits(divisor: int) -> int:
    """The templates' `Divisor`: a multiplier, and above it a shift."""
    shift = 31 + wide_shift(divisor)
    return -(-(1 << shift) // max(divisor, 1)) | shift << 32


def wide_shift(divisor: int) -> int:
    return max(divisor - 1, 0).bit_length()


def wide_multiplier(divisor: int) -> int:
    """Its top bit is always set, and it is passed as a signed number."""
    return -(-(1 << (63 + wide_shift(divisor))) // max(divisor, 1)) - 2**64


@dataclass(frozen=True)
class Member:
    """A kernel argument. `code` is its `struct` format character."""

    name: str
    type: str
    code: str
    value: Buffer | Expr | str  # a string names something that the runtime provides

    @property
    def changes_per_call(self) -> bool:
        if isinstance(self.value, Expr):
            return depends_on_floats(self.value)
        return self.value != "first_check"


class Symbols:
    def __init__(self, template: str, labels: Mapping[Expr, str], checks: Sequence[Check], is_wide: bool) -> None:
        self.labels = labels
        self.checks = checks
        self.is_wide = is_wide
        self.taken = set(_reserved(template))
        self.names: dict[Hashable, str] = {}
        self.members: dict[Hashable, Member] = {}
        self.written: set[Buffer] = set()
        self.gated: set[Buffer] = set()  # those whose stores must test for a pending error themselves
        self.functions: dict[str, str] = {}  # bodies by name

    def name(self, owner: Hashable, hint: str) -> str:
        if owner not in self.names:
            base = (
                re.sub(r"[\W_]+", "_", hint.partition("#")[0].replace("d:", "d").removeprefix("out:")).strip("_")
                or "scratch"
            )
            # Names in capitals are macros' territory, in any compiler's headers.
            base = base.lower() if base.isupper() and len(base) > 2 else base
            candidates = (base if not count else f"{base}_{count}" for count in range(len(self.taken) + 1))
            self.names[owner] = next(each for each in candidates if each not in self.taken)
            self.taken.add(self.names[owner])
        return self.names[owner]

    def provide(self, name: str, value: Buffer | Expr) -> None:
        """Adds an argument that the template itself names."""
        if isinstance(value, Buffer):
            self.members[name] = Member(name, f"{value.dtype}*", "Q", value)
        else:
            self.members[name] = Member(name, "idx", "q" if self.is_wide else "i", value)

    def buffer(self, buffer: Buffer) -> str:
        if buffer not in self.members:
            pointer = f"{'' if buffer in self.written else 'const '}{c_type(buffer.dtype)}*"
            self.members[buffer] = Member(self.name(buffer, buffer.name), pointer, "Q", buffer)
        return self.members[buffer].name

    def scalar(self, value: Expr, as_index: bool = True) -> str:
        """The argument that holds a host expression."""
        narrow = as_index and value.dtype == INDEX and not self.is_wide
        if (value, narrow) not in self.members:
            kind = ("f64", "d") if value.dtype == "float64" else ("idx", "i") if narrow else ("i64", "q")
            self.members[value, narrow] = Member(self.name((value, narrow), self._hint(value)), *kind, value)
        name = self.members[value, narrow].name
        return f"bool({name})" if value.dtype == "bool" else name

    def divisor(self, value: Expr, hint: str = "") -> str:
        """The text of a divisor that the host has prepared."""
        names = []
        for part in (wide_multiplier, wide_shift) if self.is_wide else (divisor_bits,):
            if (key := (value, part, hint)) not in self.members:
                name = self.name(key, f"by_{hint or self._hint(value)}")
                self.members[key] = Member(name, "u64" if self.is_wide else "Divisor", "q", computed(part, value))
            names.append(self.members[key].name)
        return f"WideDivisor{{{', '.join(names)}}}" if self.is_wide else names[0]

    def faults(self, name: str = "faults") -> str:
        self.members.setdefault(name, Member(name, "Faults*", "Q", name))
        return name

    def check_number(self, check: Check) -> str:
        self.members.setdefault("first_check", Member("first_check", "i64", "q", "first_check"))
        return f"first_check + {self.checks.index(check)}"

    def _hint(self, value: Expr) -> str:
        if value in self.labels:
            return self.labels[value]
        if value.op in ("size", "scalar"):
            leaf, field, axis = value.attr
            return str(leaf) if field == "value" else f"{leaf}_{'size' if field == 'shape' else 'stride'}{axis}"
        return "size" if value.dtype == INDEX else "scalar"

    def in_packing_order(self) -> list[Member]:
        """What changes with every call comes first, and 4-byte arguments last, so that nothing is padded."""
        return sorted(self.members.values(), key=lambda member: (not member.changes_per_call, member.code == "i"))
