import numpy as np
import torch

from opgen import ops
from opgen.op import op_of
from opgen.testing.calls import filled
from opgen.tools import samples

TABLES = [(50, 8), (7, 3), (2, 8), (31, 3)]


def sample_call(name, device, dtype="float64", sizes=(3, 4, 2, 5), **choices):
    """The op, and arguments for it by name with every optional array given."""
    op = getattr(ops, name)
    spec = op_of(op).spec
    types = {variable: dtype if dtype in allowed else allowed[0] for variable, allowed in spec.dtypes.items()}
    optional = frozenset(each for each in samples.optional_names(spec) if each in spec.arrays)
    layouts = samples.find_arguments(spec, samples.Case(types, choices, optional), sizes)
    values = filled(spec, layouts, np.random.default_rng(0), special_values=False).values
    return op, {name: tensors(value, device) for name, value in values.items()}


def tensors(value, device):
    if isinstance(value, list):
        return [tensors(each, device) for each in value]
    if not isinstance(value, np.ndarray):
        return value
    return torch.tensor(value, device=device, requires_grad=value.dtype.kind == "f")


def as_function_of_floats(op, arguments):
    """The call as a function of its floating tensors alone, and those tensors."""
    leaves, structure = torch.utils._pytree.tree_flatten(arguments)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

    def function(*floats):
        replaced = dict(zip(places, floats, strict=True))
        return op(**structure.unflatten([replaced.get(at, leaf) for at, leaf in enumerate(leaves)]))

    return function, [leaves[at] for at in places]


def value_and_gradients(function, *inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((each * torch.arange(each.numel(), device=each.device).view(each.shape).cos()).sum() for each in outputs)
    return outputs, torch.autograd.grad(loss, [each for each in inputs if each is not None and each.requires_grad])


def random_bags(seed, count, device):
    """Indices and offsets for each of TABLES."""
    rng = np.random.default_rng(seed)
    bags = []
    for rows, _ in TABLES:
        lengths = rng.integers(4, size=count) + (np.arange(count) == 0)
        arrays = rng.integers(rows, size=lengths.sum()), lengths.cumsum() - lengths
        bags.append(tuple(torch.tensor(each, device=device) for each in arrays))
    return bags
