"""Arrays of other libraries."""

import os

import numpy as np
import pytest

import opgen
from helpers import assert_equal
from opgen.ops import embedding
from opgen.runtime.libraries import library_of

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(params=["array_api_strict", "jax.numpy"])
def xp(request):
    return pytest.importorskip(request.param)


def test_results_and_gradients_come_back_as_the_same_kind(xp):
    weight, indices = xp.asarray([[1.0, 2.0], [3.0, 4.0]], dtype=xp.float32), xp.asarray([1, 1])
    y, pullback = opgen.vjp(embedding, weight, indices)
    gradient = pullback(y)["weight"]
    assert type(y) is type(gradient) is type(weight)
    assert y.device == weight.device
    assert bool(xp.all(gradient == xp.asarray([[0.0, 0.0], [6.0, 8.0]], dtype=xp.float32)))


def test_inputs_are_not_copied(xp):
    array = xp.ones(100)
    address = array.unsafe_buffer_pointer() if hasattr(array, "unsafe_buffer_pointer") else array._array.ctypes.data
    assert library_of(type(array)).read(array)[1] == address


def test_bfloat16_from_jax():
    jnp = pytest.importorskip("jax.numpy")
    y = embedding(jnp.ones((2, 2), jnp.bfloat16), jnp.array([1]))
    assert y.dtype == jnp.bfloat16
    assert_equal(y, [[1, 1]])


def test_they_are_never_written_or_mixed(xp):
    weight, indices = xp.ones((2, 2)), xp.asarray([1, 1])
    with pytest.raises(ValueError, match="read-only"):
        embedding(weight, indices, out=weight)
    with pytest.raises(TypeError, match="but indices is a NumPy array"):
        embedding(weight, np.array([0]))
