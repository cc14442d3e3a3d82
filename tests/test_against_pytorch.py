"""Values and gradients agree with PyTorch's functions, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import integers, normal
from opgen import ops


def x(*shape, seed=0):
    return 2 * normal(shape, "float64", seed + len(shape))


OFFSETS = np.array([0, 3, 4])
LENGTHS = [3, 1, 5]
INDICES = integers(6, 9)
TARGET = np.array([3, -100, 0, 3])
TORCH_MODES = {"sum": "sum", "mean": "mean", "prod": "prod", "max": "amax", "min": "amin"}


def per_segment(function, *arrays):
    return [function(*parts) for parts in zip(*(each.split(LENGTHS) for each in arrays), strict=True)]


def case(name, arguments, peer, **options):
    return pytest.param(name, arguments, options, peer, id="-".join([name, *map(str, options.values())]))


def elementwise(name, peer, **options):
    return case(name, [np.append(x(40), [-30, 30])], lambda x: peer(x, **options), **options)


CASES = [
    elementwise("relu", F.relu),
    elementwise("leaky_relu", F.leaky_relu),
    elementwise("elu", F.elu),
    elementwise("elu", F.elu, alpha=0.5),
    elementwise("gelu", F.gelu),
    elementwise("gelu", F.gelu, approximate="tanh"),
    elementwise("silu", F.silu),
    elementwise("mish", F.mish),
    elementwise("softplus", F.softplus),
    elementwise("softplus", F.softplus, beta=2.0, threshold=3.0),
    elementwise("hard_swish", F.hardswish),
    case("swiglu", [x(3, 8), x(3, 8, seed=1)], lambda gate, up: F.silu(gate) * up),
    case("swiglu", [x(3, 32)], lambda both: F.silu(both[:, :16]) * both[:, 16:]),
    *(
        case(name, [x(3, 4, 5)], lambda x, name=name, axis=axis: getattr(torch, name)(x, axis), axis=axis)
        for name in ("softmax", "log_softmax", "logsumexp")
        for axis in (-1, 1)
    ),
    case("softmax", [x(2, 40000)], lambda x: x.softmax(-1)),
    case("log_softmax", [x(96, 32770)], lambda x: x.log_softmax(-1)),
    case("layer_norm", [x(2, 3, 7), x(7), x(7, seed=1)], lambda x, w, b: F.layer_norm(x, (7,), w, b)),
    case("rms_norm", [x(3, 7) * 1e-8, x(7)], lambda x, w: F.rms_norm(x, (7,), w)),
    case("add_rms_norm", [x(3, 7), x(3, 7, seed=1), x(7)], lambda x, r, w: (F.rms_norm(x + r, (7,), w), x + r)),
    case("cross_entropy", [x(4, 5), TARGET], F.cross_entropy),
    *(
        case(
            "cross_entropy",
            [x(4, 5), TARGET, np.abs(x(5))],
            lambda x, t, w, how=how: F.cross_entropy(x, t, w.detach(), reduction=how, label_smoothing=0.2),
            reduction=how,
            label_smoothing=0.2,
        )
        for how in ("mean", "sum", "none")
    ),
    case("index_add", [x(6, 2), INDICES, x(9, 2)], lambda x, i, s: x.index_add(0, i, s)),
    case("index_add", [x(2, 6), INDICES, x(2, 9)], lambda x, i, s: x.index_add(1, i, s, alpha=3), axis=1, alpha=3),
    *(
        case(
            "scatter_reduce",
            [x(2, 6), integers(6, (2, 9)), x(2, 9, seed=1)],
            lambda x, i, s, how=how, own=own: x.scatter_reduce(1, i, s, how, include_self=own),
            mode=mode,
            axis=1,
            include_self=own,
        )
        for mode, how in TORCH_MODES.items()
        for own in (True, False)
    ),
    *(
        case(
            "segment_reduce",
            [x(9, 2), np.append(OFFSETS, 9)],
            lambda x, offsets, mode=mode: torch.segment_reduce(x, mode, offsets=offsets),
            mode=mode,
            include_last_offset=True,
        )
        for mode in TORCH_MODES
    ),
    case("segment_softmax", [x(9, 2), OFFSETS], lambda x, _: torch.cat(per_segment(lambda part: part.softmax(0), x))),
    case("take_along_axis", [x(2, 6), integers(6, (2, 9))], lambda x, i: x.take_along_dim(i, -1)),
    case(
        "embedding_layer_norm",
        [x(6, 4), x(5, 4, seed=1), INDICES.reshape(3, 3), x(4), x(4, seed=1)],
        lambda tokens, positions, ids, w, b: F.layer_norm(tokens[ids] + positions[:3], (4,), w, b),
    ),
    case(
        "message_passing",
        [x(6, 4), INDICES, integers(6, 9, 1), x(9)],
        lambda x, sources, targets, w: torch.zeros_like(x).index_add(0, targets, x[sources] * w[:, None]),
    ),
    case(
        "softmax_bag",
        [x(6, 4), INDICES, OFFSETS, x(9)],
        lambda w, i, _, s: torch.stack(per_segment(lambda rows, scores: scores.softmax(0) @ rows, w[i], s)),
    ),
    case(
        "quantized_bag",
        [(integers(255, (6, 4)) - 127).astype(np.int8), x(6), x(6, seed=1), INDICES, OFFSETS],
        lambda q, scale, bias, i, o: F.embedding_bag(i, q * scale[:, None] + bias[:, None], o, mode="sum"),
    ),
]


@pytest.mark.parametrize(("name", "arguments", "options", "peer"), CASES)
def test_values_and_gradients(on, name, arguments, options, peer):
    tensors = [torch.tensor(each, requires_grad=each.dtype == np.float64) for each in arguments]
    expected = peer(*tensors)
    y, pullback = on.vjp(getattr(ops, name), *arguments, **options)
    is_tuple = isinstance(y, tuple)
    dy = [x(*each.shape, seed=5) for each in (y if is_tuple else [y])]
    for ours, theirs in zip(y if is_tuple else [y], expected if is_tuple else [expected], strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-9, atol=1e-12, strict=True)
    torch.autograd.backward(expected, [torch.tensor(each) for each in dy])
    gradients = pullback(tuple(dy) if is_tuple else np.asarray(dy[0])).values()
    for ours, tensor in zip(gradients, (each for each in tensors if each.requires_grad), strict=True):
        # PyTorch has no gradient for the class weights of cross entropy.
        if tensor.grad is not None:
            np.testing.assert_allclose(ours, tensor.grad.numpy(), rtol=1e-9, atol=1e-12)


def test_rms_norm_has_pytorchs_default_epsilon_in_half_precision(on):
    small = np.full((1, 8), 2e-4, np.float16)
    np.testing.assert_allclose(on(ops.rms_norm, small), F.rms_norm(torch.tensor(small), (8,)).numpy(), rtol=1e-3)


def test_bag_layout_is_what_embedding_bag_computes(on):
    _, bags, sizes, _ = torch.embedding_bag(torch.zeros(6, 1), torch.tensor(INDICES), torch.tensor(OFFSETS), mode=1)
    layout = on(ops.bag_layout, OFFSETS, 9)
    assert (layout.bags.tolist(), layout.sizes.tolist()) == (bags.tolist(), sizes.tolist())
