"""From a spec and a call's arguments to the forward graph."""

from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.graph import builtins, elementwise, lookups, views
from opgen.graph.arguments import Arguments, Layout, Source, leaves_of, members
from opgen.graph.assumptions import current, equal, peek, size_symbol
from opgen.graph.expr import ONE, Expr, index
from opgen.graph.interpreter import MISUSE, Interpreter, place_of
from opgen.graph.node import Input, Node, Shape, full, shown
from opgen.spec.model import ArrayType, Output, Parameter, ScalarType, Spec

_SCALAR_DTYPES = {"float": "float64", "int": INDEX, "bool": "bool"}


@dataclass
class Graph:
    spec: Spec
    names: dict[str, Any] = field(default_factory=dict)  # as `compute` left them
    labels: dict[Node | Expr, str] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)  # a node, or a list of them, per array given
    outputs: dict[str, Any] = field(default_factory=dict)

    @property
    def input_leaves(self) -> dict[str, Node]:
        return leaves_of(self.inputs)

    @property
    def output_leaves(self) -> dict[str, Node]:
        return leaves_of(self.outputs)


def trace(spec: Spec, arguments: Arguments) -> Graph:
    """Builds the graph under the current assumptions, and adds to them."""
    while True:
        known_aliases = len(current().aliases)
        graph = _Tracer(spec, arguments).run()
        # Sizes found equal on the way are one symbol the next time, which lets their indices cancel.
        if len(current().aliases) == known_aliases:
            return graph


def shape_of(leaf: str, layout: Layout) -> Shape:
    return tuple(size_symbol(Source(leaf, "shape", axis)) for axis in range(len(layout.shape)))


class _Tracer:
    def __init__(self, spec: Spec, arguments: Arguments) -> None:
        self.spec = spec
        self.arguments = arguments
        self.graph = Graph(spec, dict(spec.constants))
        self.base = arguments.get("index_base", spec.constants.get("index_base"))
        # Each type variable and named size, with the input that set it.
        self.types: dict[str, tuple[str, str]] = {}
        self.sizes: dict[str | EllipsisType, tuple[Shape, str]] = {}

    def run(self) -> Graph:
        graph, parameters = self.graph, self.spec.parameters
        for each in sorted(parameters, key=lambda each: isinstance(each.type, ArrayType)):
            graph.names[each.name] = self.bind(each)
        for variable, allowed in self.spec.dtypes.items():
            graph.names[variable] = self.types.get(variable, allowed)[0]
        declared = [*self.spec.arrays.values(), *(output.type for output in self.spec.outputs)]
        is_double = any(self.dtype_of(each) == "float64" for each in declared)
        current().working_float = "float64" if is_double else "float32"
        for name, (shape, _) in self.sizes.items():
            if isinstance(name, str):
                graph.names[name] = shape[0]
                graph.labels.setdefault(shape[0], name)
        for each in parameters:
            if isinstance(each.type, ArrayType):
                self.finish_array(each, each.type)
        Interpreter(self.spec.compute, graph.names, graph.labels).run()
        for output in self.spec.outputs:
            self.add_output(output)
        return graph

    def dtype_of(self, declared: ArrayType) -> str:
        if declared.is_index:
            return "int64"
        return str(self.graph.names[declared.element]) if declared.element in self.spec.dtypes else declared.element

    def bind(self, parameter: Parameter) -> Any:
        name, declared, value = parameter.name, parameter.type, self.arguments[parameter.name]
        if value is None or not isinstance(declared, ArrayType | ScalarType):
            return value
        if isinstance(declared, ScalarType):
            dtype = _SCALAR_DTYPES[declared.element]
            bound: list[Any] = [
                Expr.make("scalar", (), dtype, Source(leaf, "value")) for leaf, _ in members(name, value)
            ]
            if any(name in (each.dims or ()) for each in self.spec.arrays.values()):
                self.sizes[name] = (builtins.size(bound[0]),), name
        else:
            bound = [self.bind_array(parameter, declared, *leaf) for leaf in members(name, value)]
            self.graph.inputs[name] = bound if declared.is_list else bound[0]
        return bound if declared.is_list else bound[0]

    def bind_array(self, parameter: Parameter, declared: ArrayType, leaf: str, layout: Layout) -> Node:
        self.check_dtype(declared, leaf, layout.dtype)
        shape = self.match(declared, parameter.written, leaf, shape_of(leaf, layout))
        return Node.make("input", (), shape, layout.dtype, Input(leaf, self.base if declared.is_index else None))

    def check_dtype(self, declared: ArrayType, leaf: str, dtype: str) -> None:
        element = declared.element
        if declared.is_index:
            if dtype not in dtypes.INTEGERS and not (declared.whole_floats and dtypes.is_float(dtype)):
                raise TypeError(f"{leaf} must have an integer dtype, not {dtype}")
        elif dtype not in (allowed := self.spec.dtypes.get(element, (element,))):
            raise TypeError(f"{leaf} is {dtype}, but must be {' or '.join(allowed)}")
        elif (first := self.types.setdefault(element, (dtype, leaf)))[0] != dtype:
            raise TypeError(f"{leaf} is {dtype}, but {first[1]} is {first[0]}; they must have one dtype")

    def match(self, declared: ArrayType, written: str, leaf: str, shape: Shape) -> Shape:
        """Checks `shape` against the declared one, and gives it in terms of the named sizes."""
        dims = declared.dims
        if dims is None:
            return shape
        problem = f"{leaf} has shape {shown(shape)}, but is declared {written.partition('=')[0].strip()}"
        spare = len(shape) - (len(dims) - (... in dims))
        if spare < 0 or (spare and ... not in dims):
            raise ValueError(problem)
        matched: Shape = ()
        for dim in dims:
            part = shape[len(matched) :][: spare if dim is ... else 1]
            if isinstance(dim, int):
                if not equal(part[0], dim):
                    raise ValueError(problem)
                matched += (index(dim),)
                continue
            known, origin = self.sizes.setdefault(dim, (part, leaf))
            if not views.same_shape(known, part):
                meaning = f"... is {shown(known)}" if dim is ... else f"{dim} is {peek(known[0])}"
                raise ValueError(f"{problem}, and {meaning} in {origin}")
            matched += known
        return matched

    def finish_array(self, parameter: Parameter, declared: ArrayType) -> None:
        names, name = self.graph.names, parameter.name
        if names[name] is not None and declared.is_index:
            names[name] = builtins.member_by_member(lookups.zero_based, names[name])
            if isinstance(names[name], Node):
                self.graph.labels.setdefault(names[name], name)
        elif names[name] is None:
            shape: Shape = ()
            for dim in declared.dims or ():
                unknown = () if dim is ... else (ONE,)
                shape += (index(dim),) if isinstance(dim, int) else self.sizes.get(dim, (unknown,))[0]
                if isinstance(dim, str):
                    names.setdefault(dim, None)
            if parameter.default is not None:
                names[name] = full(parameter.default, elementwise.widened(self.dtype_of(declared)), shape)

    def add_output(self, output: Output) -> None:
        try:
            value = self.graph.names[output.name]
            if isinstance(value, list) != output.type.is_list:
                advice = "; `stack([...])` makes an array of a list" * isinstance(value, list)
                raise TypeError(
                    f"{output.name} is {builtins.describe(value)}, but is declared {output.written}{advice}"
                )
            results = [self.result(output, leaf, member) for leaf, member in members(output.name, value)]
            self.graph.outputs[output.name] = results if output.type.is_list else results[0]
            if output.in_place and leaves_of({output.name: value}).keys() - self.graph.input_leaves.keys():
                raise ValueError(f"{output.name} is updated in place, so its length cannot change")
        except MISUSE as error:
            vars(error).update(place=place_of(error) or output.place)
            raise

    def result(self, output: Output, leaf: str, value: Any) -> Node:
        node, dtype = builtins.array(value), self.dtype_of(output.type)
        if dtypes.is_float(node.dtype) and not dtypes.is_float(dtype):
            raise TypeError(f"{leaf} is a float, but is declared {dtype}; convert it with `.astype`")
        for dim in output.type.dims or ():
            if isinstance(dim, str) and dim not in self.sizes and self.graph.names.get(dim) is not None:
                self.sizes[dim] = (builtins.size(self.graph.names[dim]),), "the arguments"
        node = views.reshape(node, self.match(output.type, output.written, leaf, node.shape))
        if output.in_place and (updated := self.graph.input_leaves.get(leaf)):
            if not views.same_shape(node.shape, updated.shape):
                raise ValueError(f"{leaf} is updated in place, so its shape cannot become {shown(node.shape)}")
            node, dtype = views.reshape(node, updated.shape), updated.dtype
        if output.type.is_index:
            node = elementwise.on_arrays("add", node, self.base)
        return elementwise.cast(node, dtype)
