"""TensorArray and tensor_array_grad."""

import copy
import pickle

import numpy as np
import pytest
from helpers.tf.checks import assert_near, each_recording, read

from rnnl.frontends import tf

ROWS = np.arange(12, dtype=np.float32).reshape(6, 2)


def perform(step, named, arrays):
    op = step["op"]
    if op == "new":
        return tf.TensorArray(np.float32, **{key: value for key, value in step.items() if key not in ("op", "as")})
    array = named[step["on"]]
    if op == "grad":
        return tf.tensor_array_grad(array, array.flow, step["source"])[0]
    where = [step[key] for key in ("index", "indices") if key in step]
    return getattr(array, op)(*where, *([arrays[step["value"]]] if "value" in step else []))


def refuses(array, action, cause=None):
    before = pickle.dumps(array)
    with pytest.raises(tf.InvalidArgumentError, match=cause):
        action()
    assert pickle.dumps(array) == before


@each_recording("ta_*")
def test_recorded_scripts(path):
    (meta, arrays), named = read(path), {}
    for step in meta["script"]:
        if "error" in step:
            refuses(named, lambda step=step: perform(step, named, arrays))
            continue
        result = perform(step, named, arrays)
        if "as" in step:
            named[step["as"]] = result
        if "out" in step:
            assert_near(np.asarray(result), arrays[step["out"]], 1e-6)
    if meta["options"]["gradients"]:
        accumulator = named["a"].grad("gradients")
        for step in reversed(meta["script"][1:]):
            mirror = getattr(
                accumulator, {"read": "write", "write": "read", "gather": "scatter"}.get(step["op"], "gather")
            )
            where = step.get("index", step.get("indices"))
            if "out" in step:
                mirror(where, arrays[f"diff_{step['out']}"])
            else:
                assert_near(mirror(where), arrays[f"diff_{step['value']}"], 1e-6)


def test_stack_and_concat_undo_unstack_and_split():
    assert_near(tf.TensorArray(np.float32, dynamic_size=True).unstack(ROWS).stack(), ROWS, 0)
    array = tf.TensorArray("float32", 3, clear_after_read=False, element_shape=[None, 2]).split(ROWS, [2, 0, 4])
    assert_near([array.read(1), array.read(2), array.concat()], [ROWS[:0], ROWS[2:], ROWS], 0)
    assert_near(
        array.grad("g").split(ROWS, [2, 0, 4]).write(0, ROWS[:2]).concat(), ROWS * [[2], [2], [1], [1], [1], [1]]
    )


def test_no_elements():
    array = tf.TensorArray(np.float32, element_shape=(4, 2))
    assert (array.stack().shape, array.concat().shape, array.split(ROWS[:0], []).size()) == ((0, 4, 2), (0, 2), 0)
    unknown = tf.TensorArray(np.float32)
    refuses(unknown, unknown.stack, "element_shape")
    refuses(unknown, unknown.concat, "concatenate")


def test_values_are_copied_both_ways():
    value = ROWS.copy()
    array = tf.TensorArray(np.float32, 1, clear_after_read=False)
    assert array.write(0, value) is array
    array.grad("g").write(0, value).write(0, value)
    value[...] = array.read(0)[...] = -1
    assert_near([array.read(0), array.grad("g").read(0)], [ROWS, 2 * ROWS], 0)


def test_tensorflows_order_of_arguments_and_its_nones():
    array = tf.TensorArray(np.float32, 1, True, False, "slots", None, None, True, [None], False, "name")
    assert array.write(1, [1.0, 2.0]).identity().element_shape == (2,)
    assert_near([array.stack(), array.read(1)], [np.float32([[0, 0], [1, 2]]), np.float32([1, 2])], 0)
    refuses(array, lambda: array.write(2, [1.0]), "shape")
    for array in (tf.TensorArray(np.float32, 2), tf.TensorArray(np.float32, 2, *[None] * 9)):
        assert_near(array.write(0, [1.0]).write(1, [2.0, 3.0]).concat(), np.float32([1, 2, 3]), 0)
        refuses(array, lambda array=array: array.read(0), "twice")
        refuses(array, lambda array=array: array.write(2, [1.0]), "does not grow")
    assert tf.TensorArray(np.float32, element_shape=3).element_shape == (3,)


def test_a_handle_gives_the_same_slots():
    first = tf.TensorArray(np.float32, dynamic_size=True).write(0, 1.0)
    second = tf.TensorArray(np.float32, size=None, handle=first.handle, flow=first.flow).write(1, 2.0)
    assert second.handle is first.handle is first
    assert_near(first.stack(), np.float32([1, 2]), 0)
    refuses(first, lambda: second.read(0), "twice")
    handle, flow = tf.tensor_array_grad(second.handle, second.flow, "g")
    tf.TensorArray(np.float32, handle=handle, flow=flow).write(0, 3.0).write(0, 4.0)
    assert first.grad("g").read(0) == 7
    shared = {"dtype": np.float32, "handle": first, "flow": 0.0}
    wrong = {"size": 2, "dynamic_size": True, "clear_after_read": False, "tensor_array_name": "a", "element_shape": ()}
    for name, value in (wrong | {"flow": None, "handle": None, "dtype": np.int32}).items():
        refuses(first, lambda name=name, value=value: tf.TensorArray(**shared | {name: value}), f"^{name}")
    refuses(first, lambda: tf.TensorArray(np.float32, None), "no handle")


def test_a_closed_array_refuses_everything():
    array = tf.TensorArray(np.float32, 2, element_shape=()).write(0, 1.0)
    array.close(name="done")
    for action in (lambda: array.read(0), lambda: array.write(1, 1.0), array.stack, lambda: array.grad("g")):
        refuses(array, action, "closed")


def test_an_array_pickled_by_the_first_release():
    array = tf.TensorArray.__new__(tf.TensorArray)
    vars(array).update(_dtype=np.dtype("f4"), _size=2, _grows=False, _clears=True, _element_shape=None, _read=set())
    vars(array).update(_identical=False, _values={0: ROWS}, _shapes={0: (6, 2)}, _accumulates=False, _accumulators={})
    assert_near(array.handle.identity().write(1, ROWS).stack(), np.stack([ROWS, ROWS]), 0)


def test_python_numbers_take_the_type():
    array = tf.TensorArray(np.float16, 2).write(0, 1).write(np.int32(1), 2.5)
    assert array.stack().dtype == np.float16
    integers = tf.TensorArray(np.int32, 1)
    refuses(integers, lambda: integers.write(0, 2.5), "int32")


def test_an_operation_that_fails_midway_changes_nothing():
    array = tf.TensorArray(np.float32, 4, dynamic_size=True).write(1, ROWS).write(2, ROWS[0])
    for action, cause in [
        (lambda: array.scatter([0, 9, 1], ROWS[:3]), "has been written"),
        (lambda: array.scatter([0, 0], ROWS[:2]), "has been written"),
        (lambda: array.scatter([0, 3], ROWS), "a row for each"),
        (lambda: array.scatter([[0]], ROWS[:1]), "vector"),
        (lambda: array.gather([1, 1]), "twice"),
        (lambda: array.gather([1, 2]), "shapes"),
        (lambda: array.gather([1, 0]), "unwritten"),
        (lambda: array.gather([0.5]), "integer"),
        (lambda: array.write(0, ROWS.astype(float)), "float32"),
        (lambda: array.unstack(1.0), "axis"),
        (lambda: array.split(ROWS, [1, 1, 1, 1]), "sum"),
        (lambda: array.split(ROWS, [3, 3]), "4 slots"),
    ]:
        refuses(array, action, cause)
    accumulator = copy.deepcopy(array).grad("g").write(1, ROWS)
    refuses(accumulator, lambda: accumulator.scatter([1, 2], np.stack([ROWS, ROWS])), "slot 2")


def test_the_flow_passes_through_and_bad_calls_lock_nothing():
    array = tf.TensorArray(np.float32, dynamic_size=True)
    for arguments in ((array, array.flow, 3), ("array", 0.0, "g")):
        with pytest.raises(TypeError):
            tf.tensor_array_grad(*arguments)
    refuses(array, lambda: tf.tensor_array_grad(array, [0.0], "g"), "flow_in")
    assert array.dynamic_size
    assert tf.tensor_array_grad(array, 2.0, "g") == (array.grad("g"), 2)
    assert array.flow.dtype == np.float32
    assert not array.dynamic_size
