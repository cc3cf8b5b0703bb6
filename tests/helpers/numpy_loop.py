"""An oracle for any NumPy step: the step itself in a float64 loop, and central differences of that."""

import numpy as np

import rnnl


def mapped(function, *nests):
    first = nests[0]
    if isinstance(first, dict):
        return {key: mapped(function, *(nest[key] for nest in nests)) for key in first}
    if isinstance(first, tuple | list):
        assert all(len(nest) == len(first) for nest in nests)
        return [mapped(function, *parts) for parts in zip(*nests)]
    return None if first is None else function(*nests)


def drawn(*shapes, seed=0, dtype=np.float32):
    """An array for each shape, and a dict or a list of them for a dict or a list of shapes."""
    rng = np.random.default_rng(seed)

    def draw(shape):
        if isinstance(shape, dict):
            return {key: draw(part) for key, part in shape.items()}
        if isinstance(shape, list):
            return [draw(part) for part in shape]
        return (rng.uniform(-1, 1, shape) / (shape[-2] ** 0.25 if shape[1:] else 1)).astype(dtype)

    return [draw(shape) for shape in shapes]


def loop(step, x, state, *rest):
    def wide(nest):
        return mapped(lambda array: np.array(array, np.float64), nest)

    steps, outputs = [], []
    mapped(lambda array: steps.append(len(array)), x)
    for t in range(steps[0]):
        output, state = step(wide(mapped(lambda array, t=t: array[t], x)), wide(state), *wide(rest))
        outputs.append(wide(output))
    return mapped(lambda *values: np.stack(values), *outputs), wide(state)


def assert_near(got, wanted, tolerance=2e-5):
    def compare(ours, theirs):
        theirs = np.asarray(theirs, np.float64)
        limit = tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours.astype(np.float64), theirs, 0, limit, strict=True)

    mapped(compare, got, wanted)


def _inner(first, second):
    products = []
    mapped(lambda a, b: products.append(np.sum(a.astype(np.float64) * b)), first, second)
    return sum(products)


def check_step(step, *arguments, tolerance=2e-5):
    """``arguments`` are x, the state, the weights and any constants. Returns the results and the gradients."""
    cell, rng = rnnl.Cell(step), np.random.default_rng(1)
    keywords = {"constants": arguments[3]} if arguments[3:] else {}
    results, pullback = cell.vjp(*arguments[:3], **keywords)
    assert_near(results, loop(step, *arguments), tolerance)
    assert_near(cell.scan(*arguments[:3], **keywords), results, tolerance)

    incoming = mapped(lambda result: rng.uniform(-1, 1, result.shape).astype(result.dtype), results)
    gradients = pullback(*incoming)
    assert len(gradients) == len(arguments)
    for position, argument in enumerate(arguments):
        direction = mapped(lambda array: rng.uniform(-1, 1, np.shape(array)), argument)

        def loss(distance, position=position, direction=direction):
            moved = mapped(lambda array, way: np.float64(array) + distance * way, arguments[position], direction)
            return _inner(incoming, loop(step, *arguments[:position], moved, *arguments[position + 1 :]))

        slope, size = (loss(1e-7) - loss(-1e-7)) / 2e-7, _inner(gradients[position], gradients[position]) ** 0.5
        assert abs(_inner(gradients[position], direction) - slope) <= 5 * tolerance * max(1, size), position
    return results, gradients
