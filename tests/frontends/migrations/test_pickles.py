"""What releases 0.1.0 and 10cc525 pickled still opens and works, and today's pickles name nothing private."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from helpers import harness, oracle, stored
from helpers.processes import needs_posix
from helpers.stored import FOLDER, MODELS, PROBLEMS, X, assert_same_names, assert_same_nests

import rnnl
from rnnl.frontends import tf
from rnnl.frontends.migrations import names

PUBLIC = ("rnnl", "rnnl.frontends.tf", "rnnl.frontends.torch")


@pytest.fixture(params=["0.1.0", "0.1.0, written again", "10cc525", "10cc525, written again"])
def opened(request):
    """Opens an old file. Its objects must also survive today's pickling."""
    folder = FOLDER / "10cc525" if "10cc525" in request.param else FOLDER
    return lambda name: stored.load_pickle(folder / name, again="again" in request.param)


def test_values_equal_todays(opened):
    core, today = opened("core.pkl"), stored.values()
    assert_same_names(core["names"], rnnl)
    for old in (core["values"], opened("values.pkl")):
        assert old == today
        assert repr(old["descs"]) + repr(old["memory_descs"]) == repr(today["descs"]) + repr(today["memory_descs"])
        assert hash(old["backward"]) == hash(today["backward"])
        assert all(old["members"][name] is member for name, member in today["members"].items())
        assert old["memory_descs"][2].dims[0] is rnnl.RUNTIME_DIM


def test_errors_keep_their_classes(opened):
    errors = opened("core.pkl")["errors"]
    kinds = [rnnl.Error, rnnl.InvalidArguments, rnnl.Unimplemented, rnnl.OutOfMemory, rnnl.MissingPackage]
    assert list(map(type, errors)) == kinds and "tpu" in str(errors[1])


@pytest.mark.parametrize("name", ["lstm", "relu", "augru", "rows", "gru"])
def test_descriptors_attributes_and_streams_run(opened, name):
    core, problem = opened("core.pkl"), PROBLEMS[name]
    values, data = core["values"], problem.data()
    desc = core["with_packed_weights"] if name == "gru" else values["descs"][name]
    pd = rnnl.PrimitiveDesc(desc, values["engine"], values["attrs"][name])
    args = {each: rnnl.Memory(pd.arg_desc(each), pd.engine) for each in pd.args}
    for each in args.keys() & data.keys() - set(problem.outputs()):
        rnnl.reorder(data[each], args[each], attr=pd.attr, arg=each)
    rnnl.Primitive(pd).execute(core["stream"], args)
    core["stream"].wait()
    results = {"dst_layer": args["dst_layer"].numpy()}
    harness.assert_close(results, oracle.forward(problem, data), data_type="bf16" if name == "rows" else "f32")


def assert_packs_as_todays(old, engine):
    today = stored.packed(engine)
    assert old["relu"] == today["relu"] and pickle.loads(pickle.dumps(today)) == today
    for name in ("lstm", "gru", "rows"):
        weights = PROBLEMS[name].data()["weights_iter"]
        plain = rnnl.Memory(rnnl.MemoryDesc(weights.shape, "f32", "ldigo"), engine)
        rnnl.reorder(rnnl.reorder(weights, rnnl.Memory(old[name], engine)), plain)
        np.testing.assert_allclose(plain.numpy(), weights, atol=0.02 if name == "rows" else 1e-6)


def test_packed_descriptors_pack(opened, engine):
    assert_packs_as_todays(opened("core.pkl")["packed"], engine)


def test_a_gpu_engine_opens_without_a_gpu_and_works_with_one(opened, request):
    old = opened("gpu.pkl")
    assert (old["engine"].kind, old["engine"].threads) == ("gpu", 1)
    request.getfixturevalue("gpu_engine")
    assert_packs_as_todays(old["packed"], old["engine"])
    with pytest.raises(TypeError, match="one process"):
        pickle.dumps(rnnl.Stream(old["engine"]))


def test_models_layers_and_reports(opened):
    core, recorded = opened("core.pkl"), np.load(MODELS / "pytorch.npz")
    for name, tolerance in (("f32", 1e-5), ("int8", 0.02)):
        assert core["models"][name].engine == rnnl.Engine("cpu", threads=2)
        np.testing.assert_allclose(core["models"][name](recorded["x"])[0], recorded["y"], atol=tolerance)
    today = rnnl.load(MODELS / "v1_int8.safetensors")
    assert core["report"] == core["models"]["int8"].report == today.report and str(core["report"]) == str(today.report)
    rebuilt = rnnl.Model([core["layer"], *today.layers[1:]])
    np.testing.assert_array_equal(rebuilt(recorded["x"])[0], today(recorded["x"])[0])


def test_tensorflows_cells_and_results(opened):
    old = opened("tensorflow.pkl")
    assert_same_names(old["names"], tf)
    for name, cell in old["cells"].items():
        assert_same_nests(old["results"][name], tf.dynamic_rnn(cell, X, dtype=np.float32))
    assert old["cells"]["users"].note == "mine" and old["cells"]["stack"]._cells[0] is old["cells"]["gru"]
    gate = 1 / (1 + np.exp(-1))  # the kernels start as zeros, and the biases as ones
    np.testing.assert_allclose(old["unbuilt"](X[0], np.zeros((2, 2), "f4"))[0], (1 - gate) * np.tanh(1), atol=1e-5)
    assert_same_nests(old["cudnn"], stored.tensorflow()["cudnn"])


def test_a_tensor_array_goes_on_where_it_was(opened):
    array = opened("tensorflow.pkl")["array"]
    for bad in (lambda: array.read(0), lambda: array.write(1, [0, 0]), lambda: array.write(2, [1, 2, 3])):
        with pytest.raises(rnnl.InvalidArguments):
            bad()
    assert array.write(2, [7, 8]).gather([1, 2]).tolist() == [[3, 4], [7, 8]]
    assert tf.tensor_array_grad(array.handle, array.flow, "a")[0].write(1, [1, 1]).read(1).tolist() == [6, 7]


def test_pytorchs_modules(opened):
    old = opened("pytorch.pt")
    import torch

    from rnnl.frontends import torch as front_end

    assert_same_names(old["names"], front_end)
    assert isinstance(old["error"], RuntimeError) and isinstance(old["error"], rnnl.InvalidArguments)
    assert old["modules"]["frozen"].frozen and not old["modules"]["lstm"].frozen
    assert old["modules"]["lstm"].kernel_devices == ("cpu",)
    for name, module in old["modules"].items():
        with torch.no_grad():
            torch.testing.assert_close(module(torch.from_numpy(X))[0], old["results"][name], atol=1e-5, rtol=0)
        module(torch.from_numpy(X))[0].sum().backward()
        assert all(parameter.grad.any() for parameter in module.parameters())


def wrapped_cell():
    inner = tf.DeviceWrapper(tf.ResidualWrapper(tf.GRUCell(3)), "/cpu:0")
    cell = tf.DropoutWrapper(inner, 0.5, 0.5, 0.5, True, input_size=3, dtype=np.float32, seed=1)
    cell(X[0], X[1])
    return cell


def test_a_wrapper_goes_on_with_the_same_masks():
    cell = wrapped_cell()
    other = pickle.loads(pickle.dumps(cell))
    assert_same_nests(other(X[0], X[1]), cell(X[0], X[1]))
    assert_same_nests(*(tf.dynamic_rnn(each, X, dtype=np.float32) for each in (other, cell)))


def shared_arrays():
    first = tf.TensorArray(np.float32, 2)
    return tf.TensorArray(np.float32, None, handle=first.handle, flow=first.flow), first


def test_arrays_of_one_handle_still_share_their_slots():
    for order in (1, -1):
        one, other = pickle.loads(pickle.dumps(shared_arrays()[::order]))
        one.write(1, 5.0)
        assert other.read(1) == 5
        other.close()
        with pytest.raises(rnnl.InvalidArguments, match="closed"):
            one.write(0, 1.0)


class Slotted(tf.GRUCell):
    __slots__ = ("extra",)


class Restoring(tf.GRUCell):
    def __setstate__(self, state):
        vars(self).update(state)


def test_a_subclass_keeps_its_attributes_and_its_own_way_to_restore_them():
    cell, attr = Slotted(2), rnnl.PrimitiveAttr()
    cell.extra, cell.num_units, attr.note = 1, "theirs", 2
    cell, attr = copy.deepcopy((cell, attr))
    assert (cell.extra, cell.num_units, attr.note) == (1, "theirs", 2)
    for each in (cell, copy.deepcopy(Restoring(2))):
        assert each(X[0], np.zeros((2, 2), "f4"))[0].shape == (2, 2)


def private_words(data, others=()):
    """The modules and attributes in a pickle that are rnnl's and not public."""
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    modules = {word.split()[0] for word in words if word.startswith("rnnl.")}
    return modules - set(PUBLIC) | {word for word in words if word[:1] == "_" and word.isidentifier()} - set(others)


@pytest.mark.parametrize("protocol", [2, 5])
def test_todays_pickles_name_nothing_private(protocol, gpu_engine):
    objects = stored.core(), stored.gpu(), stored.tensorflow(), wrapped_cell(), shared_arrays()
    numpys = ("_reconstruct", "_frombuffer", "__generator_ctor", "__bit_generator_ctor", "__pyx_unpickle_SeedSequence")
    assert not private_words(pickle.dumps(objects, protocol), numpys)
    assert private_words((FOLDER / "core.pkl").read_bytes(), numpys) > {"rnnl.engines.engine", "_tensors"}


def test_torch_save_names_nothing_private():
    torch = pytest.importorskip("torch")
    torch.save(stored.pytorch(), file := io.BytesIO())
    data = zipfile.ZipFile(file).read("archive/data.pkl")
    assert not private_words(data, vars(torch.nn.LSTM(1, 1)))


@needs_posix
def test_each_old_name_is_found_by_a_process_that_has_not_imported_rnnl():
    """Each in a child of its own, as one import would do the work for the others."""
    code = """if True:
        import os, pickle, sys, numpy
        for old in sys.argv[1:]:
            if not os.fork():
                pickle.loads(b"c" + old.replace(":", "\\n").encode() + b"\\n.")
                os._exit(0)
            assert os.wait()[1] == 0, old
    """
    by_package = {old.partition(":")[0].rpartition(".")[0]: old for old in names.OLD_NAMES if "torch" not in old}
    subprocess.run([sys.executable, "-c", code, *by_package.values()], check=True)
