"""What release 10cc525 added to the things that can be stored still opens, and gives the results that it gave then."""

import io
import pickle

import numpy as np
import pytest
from helpers import stored_additions as additions
from helpers.stored import X, assert_same_names, assert_same_nests, load_pickle
from helpers.stored_additions import FOLDER, STATE, WEIGHTS

import rnnl


@pytest.fixture(params=["as written", "written again"])
def opened(request):
    return lambda name: load_pickle(FOLDER / name, again=request.param == "written again")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_own_cells_and_their_descriptors(opened, engine):
    old = opened("own_cells.pkl")
    assert_same_names(old["names"], rnnl.ops)
    assert old["cells"]["decorated"] is additions.decorated_step
    for name, cell in old["cells"].items():
        assert_same_nests(old["results"][name], cell.scan(X, STATE, WEIGHTS))
        assert old["descs"][name] == additions.cell_descs(cell)
        pd = rnnl.PrimitiveDesc(old["descs"][name]["forward"], engine)
        args = {each: rnnl.Memory(pd.arg_desc(each), engine) for each in pd.args}
        for each, values in {"src_layer": X, "src_iter": STATE, "weights.u": WEIGHTS["u"]}.items():
            rnnl.reorder(values, args[each])
        rnnl.Primitive(pd).execute(rnnl.Stream(engine), args)
        assert_same_nests(old["results"][name][0], args["dst_layer"].numpy())


def test_wrappers_go_on_with_the_same_masks(opened):
    old = opened("wrappers.pkl")
    for name, cell in old["cells"].items():
        assert_same_nests(old["results"][name], additions.wrapper_results(cell))


@pytest.mark.parametrize(("name", "tolerance"), [("f32", 1e-5), ("int8", 0.01)])  # machines round int8 differently
def test_models_pickled_and_saved(opened, name, tolerance):
    old = opened("models.pkl")
    pickled, saved = old["models"][name], rnnl.load(FOLDER / f"{name}.safetensors")
    assert pickled.report == saved.report and (saved.report is None) == (name == "f32")
    for model in (pickled, saved):
        assert_same_nests(old["results"][name], model(X, batch_first=True), tolerance)


def assert_same_results(torch, modules):
    results = load_pickle(FOLDER / "modules.pt")["results"]
    for name, module in modules.items():
        tolerance = 0.01 if name.startswith("int8") else 1e-5
        with torch.no_grad():
            torch.testing.assert_close(additions.module_result(name, module), results[name], atol=tolerance, rtol=0)


def test_whole_modules(opened, torch):
    modules = opened("modules.pt")["modules"]
    assert_same_results(torch, modules)
    assert [name for name, module in modules.items() if getattr(module, "frozen", False)] == ["frozen_cell", "frozen"]
    assert [type(modules[name]).__name__ for name in ("int8", "int8_cell")] == ["Int8Recurrent", "Int8Cell"]
    assert isinstance(modules["int8"].report, rnnl.Report)
    for name in ("lstm_cell", "frozen_cell", "scan"):
        additions.module_result(name, modules[name])[0].sum().backward()
        assert all(parameter.grad is not None for parameter in modules[name].parameters())


@pytest.mark.filterwarnings("ignore:samples of about")
def test_state_dicts_load_into_new_modules(torch):
    modules = additions.float_modules(seed=1) | additions.int8_modules(seed=1)
    for name, state in torch.load(FOLDER / "state_dicts.pt", weights_only=True).items():
        modules[name].load_state_dict(state)
    assert_same_results(torch, modules)


def test_weights_only_takes_modules_whose_public_classes_are_allowed(torch):
    from rnnl.frontends import torch as front_end

    ours = [value for value in vars(front_end).values() if isinstance(value, type)]
    with torch.serialization.safe_globals([*ours, rnnl.Report, rnnl.LayerReport, torch.nn.GRUCell]):
        modules = torch.load(FOLDER / "modules.pt", weights_only=True)["modules"]
        torch.save(modules, file := io.BytesIO())
        file.seek(0)
        again = torch.load(file, weights_only=True)
    assert_same_results(torch, modules)
    assert_same_results(torch, again)
    with pytest.raises(pickle.UnpicklingError, match=r"rnnl\.frontends\.torch\.RNNCell"):
        torch.load(FOLDER / "modules.pt", weights_only=True)


def test_weights_only_takes_a_module_of_the_first_release_by_its_old_name(torch):
    """Its file also holds functions and an error, which must be allowed too."""
    from rnnl.frontends import torch as front_end

    home = "rnnl.frontends.torch.modules"
    allowed = [(getattr(front_end, name), f"{home}.{name}") for name in ("RNN", "LSTM", "GRU", "convert")]
    allowed += [(front_end.ShapeError, f"{home}._ShapeError"), torch.nn.Sequential, torch.nn.Linear]
    with torch.serialization.safe_globals(allowed):
        old = torch.load(FOLDER.parent / "pytorch.pt", weights_only=True)
    for name, module in old["modules"].items():
        np.testing.assert_allclose(module(torch.from_numpy(X))[0].detach(), old["results"][name], atol=1e-5)
