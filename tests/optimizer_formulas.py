"""The bundled optimizers in float64 NumPy. Each takes the touched rows of the gradient and of its arrays."""

import numpy as np


def sgd(g, weight, step, lr):
    return [weight - lr * g]


def adagrad(g, weight, accum, step, lr):
    accum = accum + g * g
    return [weight - lr * g / (np.sqrt(accum) + 1e-10), accum]


def rowwise_adagrad(g, weight, accum, step, lr):
    accum = accum + (g * g).mean(1)
    return [weight - lr * g / (np.sqrt(accum)[:, None] + 1e-8), accum]


def lazy_adam(g, weight, m, v, step, lr):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return [weight - lr * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * m / (np.sqrt(v) + 1e-8), m, v]


FORMULAS = {each.__name__: each for each in (sgd, adagrad, rowwise_adagrad, lazy_adam)}


def zero_state(name, rows, width):
    shapes = {"adagrad": {"accum": (rows, width)}, "rowwise_adagrad": {"accum": (rows,)}}
    shapes["lazy_adam"] = {"m": (rows, width), "v": (rows, width)}
    return {key: np.zeros(shape, np.float32) for key, shape in shapes.get(name, {}).items()}


def apply(name, arrays, gradient, touched, step, lr):
    """Changes `arrays`, the table first, in place."""
    new = FORMULAS[name](gradient[touched], *(each[touched] for each in arrays), step, lr)
    for array, rows in zip(arrays, new, strict=True):
        array[touched] = rows
