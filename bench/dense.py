"""Dense ops and users' formulas: fixed cases with targets, the four fusions, and a random sweep."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

import formulas
import inputs
import opgen
from lookups import label, share_read
from opgen import ops
from races import Case, Problem, case

ELEMENTS = 2**27
WIDTHS = [2, 3, 8, 64, 100, 768, 1000, 4096, 50257, 128256, 10**6]
type Maker = Callable[[int, int, str, str], Problem]  # takes rows, width, dtype and layout


@functools.cache
def example(name: str) -> Callable[..., object]:
    return opgen.load(Path(__file__).parents[1] / "examples" / "specs" / f"{name}.yaml")


def plain(op: Callable[..., object], eager: Callable[..., object], *shapes: str, **options: object) -> Maker:
    """For ops on arrays of the shapes `full` and `row`."""

    def make(rows: int, width: int, dtype: str, layout: str) -> Problem:
        arrays = [
            inputs.normal(rows, width, dtype=dtype, layout=layout)
            if each == "full"
            else inputs.normal(width, dtype=dtype)
            for each in shapes or ["full"]
        ]
        return Problem(op, arrays, eager, options)

    return make


def over_middle_axis(rows: int, width: int, dtype: str, layout: str) -> Problem:
    x = inputs.normal(math.isqrt(rows), math.isqrt(rows), width, dtype=dtype, layout=layout)
    return Problem(ops.softmax, [x], lambda x: x.softmax(1), {"axis": 1})


def weighted_sum(rows: int, width: int, dtype: str, layout: str) -> Problem:
    def eager(xs: list[torch.Tensor]) -> torch.Tensor:
        return (xs[0] * 0.5).add_(xs[1], alpha=2.0).sub_(xs[2]).add_(xs[3], alpha=3.0)

    xs = [inputs.normal(rows, width, dtype=dtype, layout=layout) for _ in range(4)]
    return Problem(ops.eltwise, [xs], eager, {"coeffs": [0.5, 2.0, -1.0, 3.0]})


def pair(mode: str, second: str) -> Maker:
    def make(rows: int, width: int, dtype: str, layout: str) -> Problem:
        shape = {"row": (width,), "column": (rows, 1)}.get(second, (rows, width))
        b = inputs.normal(*shape, dtype=dtype, layout="transposed" if second == "transposed" else "plain")
        eager = torch.add if mode == "sum" else torch.mul
        a = inputs.normal(rows, width, dtype=dtype, layout=layout)
        return Problem(ops.eltwise, [[a, b]], lambda xs: eager(*xs), {"mode": mode})

    return make


def classified(op: Callable[..., object], eager: Callable[..., object]) -> Maker:
    def make(rows: int, width: int, dtype: str, layout: str) -> Problem:
        return Problem(op, [inputs.normal(rows, width, dtype=dtype, layout=layout), inputs.indices(width, rows)], eager)

    return make


def segmented(op: Callable[..., object], eager: Callable[..., object]) -> Maker:
    def make(rows: int, width: int, dtype: str, layout: str) -> Problem:
        at, offsets = inputs.bags(1, -(-rows // 31), "ragged" if rows > 1000 else min(rows, 31), "same")
        return Problem(op, [inputs.normal(len(at), width, dtype=dtype, layout=layout), offsets], eager)

    return make


def along_axis(rows: int, width: int, dtype: str, layout: str) -> Problem:
    x, at = inputs.normal(rows, width, dtype=dtype, layout=layout), inputs.indices(width, rows * width)
    return Problem(ops.take_along_axis, [x, at.view(rows, width)], lambda x, at: x.gather(1, at))


def adamw_step(rows: int, width: int, dtype: str, layout: str) -> Problem:
    arrays = [inputs.normal(rows, width, dtype=each) for each in (dtype, dtype, "f32", "f32")]
    arrays[3].abs_()
    return Problem(example("adamw_step"), arrays, formulas.adamw_step, {"step": 10})


def bilinear_sample(rows: int, width: int, dtype: str, layout: str) -> Problem:
    side = min(128, 2 + math.isqrt(rows))  # bfloat16 has halves up to here
    # Away from whole numbers, where the gradient jumps.
    points = (inputs.indices(side - 1, 2 * rows).view(rows, 2) + 0.5).to(inputs.DTYPES[dtype])
    return Problem(
        example("bilinear_sample"), [inputs.normal(side, side, width, dtype=dtype), points], formulas.bilinear_sample
    )


def fake_quant(rows: int, width: int, dtype: str, layout: str) -> Problem:
    scale = 2.0 ** -(inputs.indices(3, width) + 1).to(inputs.DTYPES[dtype])
    return Problem(
        example("fake_quant"), [inputs.normal(rows, width, dtype=dtype, layout=layout), scale], formulas.fake_quant
    )


def fm_score(rows: int, width: int, dtype: str, layout: str) -> Problem:
    arrays = [inputs.normal(*shape, dtype=dtype) for shape in ((rows, width), (rows,), ())]
    features = inputs.indices(rows, -(-rows // 26) * 26, "zipf").view(-1, 26)
    return Problem(example("fm_score"), [*arrays, features], formulas.fm_score, {}, share_read(features, rows))


def gat_aggregate(rows: int, width: int, dtype: str, layout: str) -> Problem:
    edges = -(-rows // 4)
    nodes = 2 + edges // 10
    arrays = [
        inputs.normal(*shape, dtype=dtype) * width**-0.25 for shape in ((nodes, 4, width), (4, width), (4, width))
    ]
    return Problem(
        example("gat_aggregate"), [*arrays, *(inputs.indices(nodes, edges) for _ in "sd")], formulas.gat_aggregate
    )


def rope(rows: int, width: int, dtype: str, layout: str) -> Problem:
    length = min(512, -(-rows // 8))
    x = inputs.normal(-(-rows // (8 * length)), length, 8, width + width % 2, dtype=dtype)
    return Problem(example("rope"), [x, torch.arange(length, device=x.device)], formulas.rope)


def spring_forces(rows: int, width: int, dtype: str, layout: str) -> Problem:
    springs = rows * width // 8 + 1
    points = 3 + springs // 4
    first = inputs.indices(points, springs)
    edges = torch.stack([first, (first + 1 + inputs.indices(points - 1, springs)) % points], 1)
    arrays = [inputs.normal(points, 3, dtype=dtype), edges, inputs.normal(springs, dtype=dtype)]
    return Problem(example("spring_forces"), arrays, formulas.spring_forces)


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-5)


def segment_sum(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return formulas.summed_into(len(offsets), formulas.bag_of_each(offsets, len(x)), x)


def segment_softmax(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return formulas.softmax_by(len(offsets), formulas.bag_of_each(offsets, len(x)), x)


def makers() -> dict[str, Maker]:
    same = {"relu": F.relu, "leaky_relu": F.leaky_relu, "elu": F.elu, "gelu": F.gelu, "silu": F.silu, "mish": F.mish}
    same |= {"softplus": F.softplus, "softmax": lambda x: x.softmax(-1), "log_softmax": lambda x: x.log_softmax(-1)}
    same |= {"logsumexp": lambda x: x.logsumexp(-1)}
    return {name: plain(getattr(ops, name), eager) for name, eager in same.items()} | {
        "gelu tanh": plain(ops.gelu, lambda x: F.gelu(x, approximate="tanh"), approximate="tanh"),
        "swiglu": plain(ops.swiglu, lambda gate, up: F.silu(gate) * up, "full", "full"),
        "add row": pair("sum", "row"),
        "multiply column": pair("prod", "column"),
        "add transposed": pair("sum", "transposed"),
        "softmax outer": plain(ops.softmax, lambda x: x.softmax(0), axis=0),
        "softmax middle": over_middle_axis,
        "logsumexp outer": plain(ops.logsumexp, lambda x: x.logsumexp(0), axis=0),
        "layer_norm": plain(ops.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), "full", "row", "row"),
        "rms_norm": plain(ops.rms_norm, rms_norm, "full", "row", eps=1e-5),
        "add_rms_norm": plain(ops.add_rms_norm, formulas.add_rms_norm, "full", "full", "row", eps=1e-5),
        "cross_entropy": classified(ops.cross_entropy, F.cross_entropy),
        "segment_reduce": segmented(ops.segment_reduce, segment_sum),
        "segment_softmax": segmented(ops.segment_softmax, segment_softmax),
        "take_along_axis": along_axis,
        "adamw_step": adamw_step,
        "fake_quant": fake_quant,
        "focal_loss": classified(example("focal_loss"), formulas.focal_loss),
        "heat_step": plain(example("heat_step"), formulas.heat_step),
        **{each.__name__: each for each in NARROW},
    }


# Their widths are channels or features.
NARROW = (bilinear_sample, fm_score, gat_aggregate, rope, spring_forces)


def fixed(seed: int, largest: int) -> Iterator[Case]:
    sigmoid = plain(ops.hard_sigmoid, F.hardsigmoid, alpha=1 / 6)
    table = [
        ("hard_sigmoid", sigmoid, ELEMENTS, "f32", "plain", 360),
        ("hard_sigmoid", sigmoid, ELEMENTS, "f16", "plain", 182),
        ("hard_sigmoid", sigmoid, ELEMENTS, "f16", "shifted", 188),
        ("eltwise sum of 4", weighted_sum, ELEMENTS, "f32", "plain", 865),
        ("eltwise sum of 4", weighted_sum, ELEMENTS, "f16", "plain", 435),
        ("a + b.T", pair("sum", "transposed"), 16384, "f16", "plain", 280),
    ]
    for width, softmax_target, norm_target in ((64, 184, 184), (4096, 190, 184), (131072, 240, 240)):
        table.append(("softmax", makers()["softmax"], width, "f16", "plain", softmax_target))
        table.append(("rms_norm", plain(ops.rms_norm, rms_norm, eps=1e-5), width, "f16", "plain", norm_target))
    for name, make, width, dtype, layout, target in table:
        sizes = (ELEMENTS // width, width, dtype, layout)
        yield case("dense", label(name, *sizes), functools.partial(make, *sizes), {"forward": target}, compiles=True)
    for name, rows, width in (("layer_norm", 32768, 4096), ("rms_norm", 131072, 768), ("cross_entropy", 1024, 128256)):
        make = functools.partial(makers()[name], rows, width, "bf16", "plain")
        yield case("transformer", label(name, rows, width, "bf16"), make, ["forward", "backward"], compiles=True)


def fusions(seed: int, largest: int) -> Iterator[Case]:
    def embedding_layer_norm() -> Problem:
        tokens, positions, weight, bias = (
            inputs.normal(*each, 768, dtype="bf16") for each in ([50257], [1024], [], [])
        )
        at = inputs.indices(50257, 65536, "zipf").view(64, 1024)
        arrays = [tokens, positions, at, weight, bias]
        return Problem(ops.embedding_layer_norm, arrays, formulas.embedding_layer_norm, {}, share_read(at, 50257))

    def message_passing() -> Problem:
        ends = [inputs.indices(200_000, 4_000_000, spread) for spread in ("zipf", "uniform")]
        arrays = [inputs.normal(200_000, 64, dtype="f32"), *ends, inputs.normal(4_000_000, dtype="f32")]
        return Problem(ops.message_passing, arrays, formulas.message_passing)

    def softmax_bag() -> Problem:
        at, offsets = inputs.bags(10**6, 32768, "ragged", "zipf")
        arrays = [inputs.normal(10**6, 64, dtype="f32"), at, offsets, inputs.normal(len(at), dtype="f32")]
        return Problem(ops.softmax_bag, arrays, formulas.softmax_bag, {}, share_read(at, 10**6))

    def quantized_bag() -> Problem:
        at, offsets = inputs.bags(10**6, 32768, 32, "zipf")
        table = (inputs.normal(10**6, 128, dtype="f32") * 30).to(torch.int8)
        arrays = [table, *(inputs.normal(10**6, dtype="f32") for _ in "sb"), at, offsets]
        return Problem(ops.quantized_bag, arrays, formulas.quantized_bag, {}, share_read(at, 10**6))

    for make in (embedding_layer_norm, message_passing, softmax_bag, quantized_bag):
        yield case("fusions", make.__name__, make, ["both"], compiles=True)


def sweep(seed: int, largest: int) -> Iterator[Case]:
    draw = random.Random(seed)
    compiled = set(draw.sample(range(100), 30))
    for number, (name, make) in enumerate(itertools.islice(itertools.cycle(makers().items()), 100)):
        # Half of the cases are large enough for memory to matter.
        elements = min(largest, int(10 ** draw.uniform(*draw.choice([(1, 7), (7, 8)]))))
        width = draw.choice([each for each in WIDTHS if each <= min(elements // 2, 100 if make in NARROW else 10**6)])
        # Two elements normalise to their signs, whose gradient is all rounding error and cannot be checked.
        width = max(width, 3) if name == "layer_norm" else width
        dtype = draw.choice(list(inputs.DTYPES))
        layout = "plain" if make in (*NARROW, adamw_step) else draw.choices(inputs.LAYOUTS, [3, 1, 1, 1])[0]
        sizes = (elements // width, width, dtype, layout)
        passes = ["forward"] if make is adamw_step else ["forward", "backward"]
        yield case("dense sweep", label(name, *sizes), functools.partial(make, *sizes), passes, number in compiled)
