"""From a spec and a call's arguments to the forward graph."""

from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.graph import builtins, elementwise, lookups, sparse, views
from opgen.graph.arguments import Arguments, Layout, Source, leaves_of, members
from opgen.graph.assumptions import current, equal, peek, size_symbol
from opgen.graph.expr import ONE, Expr, index
from opgen.graph.interpreter import MISUSE, Interpreter, place_of
from opgen.graph.node import Input, Node, Shape, full, shown
from opgen.spec.model import ArrayType, Dim, Output, Parameter, ScalarType, Spec

_SCALAR_DTYPES = {"float": "float64", "int": INDEX, "bool": "bool"}


@dataclass
class Graph:
    spec: Spec
    names: dict[str, Any] = field(default_factory=dict)  # as `compute` left them
    labels: dict[Node | Expr, str] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)  # a node, or a list of them, per array given
    outputs: dict[str, Any] = field(default_factory=dict)
    arguments: Arguments = field(default_factory=dict)
    # For in-place outputs that change only in some rows: which rows, and the values there.
    changes: dict[str, tuple[Node, Node]] = field(default_factory=dict)

    @property
    def input_leaves(self) -> dict[str, Node]:
        return leaves_of(self.inputs)

    @property
    def output_leaves(self) -> dict[str, Node]:
        return leaves_of(self.outputs)


def trace(spec: Spec, arguments: Arguments, prefix: str = "") -> Graph:
    """Builds the graph under the current assumptions, and adds to them.

    To be part of another op's graph, its arguments' names have a `prefix`, and its `rows` input is a node.
    """
    while True:
        known_aliases = len(current().aliases)
        graph = _Tracer(spec, arguments, prefix).run()
        # Sizes found equal on the way are one symbol the next time, which lets their indices cancel.
        if len(current().aliases) == known_aliases:
            return graph


def shape_of(leaf: str, layout: Layout) -> Shape:
    return tuple(size_symbol(Source(leaf, "shape", axis)) for axis in range(len(layout.shape)))


class _Tracer:
    def __init__(self, spec: Spec, arguments: Arguments, prefix: str) -> None:
        self.spec = spec
        self.prefix = prefix
        self.graph = Graph(spec, dict(spec.constants), arguments=arguments)
        self.touched: dict[Dim, Node] = {}  # by the named size of a `rows` input
        self.base = arguments.get(f"{prefix}index_base", spec.constants.get("index_base"))
        # Each type variable and named size, with the input that set it.
        self.types: dict[str, tuple[str, str]] = {}
        self.sizes: dict[str | EllipsisType, tuple[Shape, str]] = {}

    def run(self) -> Graph:
        graph, parameters = self.graph, self.spec.parameters
        for each in sorted(parameters, key=lambda each: isinstance(each.type, ArrayType) and 1 + each.type.is_rows):
            graph.names[each.name] = self.bind(each)
        for variable, allowed in self.spec.dtypes.items():
            graph.names[variable] = self.types.get(variable, allowed)[0]
        declared = [*self.spec.arrays.values(), *(output.type for output in self.spec.outputs)]
        floats = set(filter(dtypes.is_float, map(self.dtype_of, declared)))
        current().working_float = "float64" if "float64" in floats else "float32"
        current().has_only_halves = bool(floats) and floats.issubset(dtypes.HALVES)
        for name, (shape, _) in self.sizes.items():
            if isinstance(name, str) and name.isidentifier():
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
        name, declared, value = parameter.name, parameter.type, self.graph.arguments[self.prefix + parameter.name]
        if value is None or not isinstance(declared, ArrayType | ScalarType):
            return value
        if isinstance(declared, ScalarType):
            dtype = _SCALAR_DTYPES[declared.element]
            bound: list[Any] = [
                Expr.make("scalar", (), dtype, Source(leaf, "value")) for leaf, _ in members(self.prefix + name, value)
            ]
            if any(name in (each.dims or ()) for each in self.spec.arrays.values()):
                self.sizes[name] = (builtins.size(bound[0]),), name
        elif declared.is_rows:
            return self.bind_rows(parameter, declared, value)
        else:
            bound = [self.bind_array(parameter, declared, *leaf) for leaf in members(self.prefix + name, value)]
            self.graph.inputs[name] = bound if declared.is_list else bound[0]
        return bound if declared.is_list else bound[0]

    def bind_array(self, parameter: Parameter, declared: ArrayType, leaf: str, layout: Layout) -> Node:
        self.check_dtype(declared, leaf, layout.dtype)
        shape = self.match(declared, parameter.written, leaf, shape_of(leaf, layout))
        return Node.make("input", (), shape, layout.dtype, Input(leaf, self.base if declared.is_index else None))

    def bind_rows(self, parameter: Parameter, declared: ArrayType, value: Any) -> Node:
        name, (first, *others) = parameter.name, declared.dims or ()
        if not isinstance(value, Node):
            if len(value) != 2 or first not in self.sizes:
                raise TypeError(
                    f"{name} must be a pair of indices and values, and another input must have {first} rows"
                )
            count = f"the length of {name}[0]"
            kinds = ArrayType("index", (count,)), ArrayType(value[1].dtype, (count, *others))
            if not dtypes.is_float(value[1].dtype):
                raise TypeError(f"the values of {name} must be floats, not {value[1].dtype}")
            indices, values = self.graph.inputs[name] = [
                self.bind_array(parameter, kind, *leaf) for kind, leaf in zip(kinds, members(name, value), strict=True)
            ]
            value = builtins.scatter_reduce(values, lookups.zero_based(indices), self.sizes[first][0])
        rows: Node = views.reshape(value, self.match(declared, parameter.written, name, value.shape))
        scatters = sparse.scatters_behind(value, value.shape[0])
        assert scatters is not None
        self.touched[first] = views.reshape(sparse.touched_rows(scatters, value.shape[0]), rows.shape[:1])
        return rows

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
        node = elementwise.cast(node, dtype)
        dims = self.spec.arrays[output.name].dims if output.in_place else None
        if dims and (touched := self.touched.get(dims[0])):
            touched = views.reshape(touched, (*touched.shape, *(ONE,) * (node.ndim - 1)))
            self.graph.changes[leaf] = views.broadcast_to(touched, node.shape), node
            return elementwise.where(touched, node, self.graph.input_leaves[leaf])
        return node
