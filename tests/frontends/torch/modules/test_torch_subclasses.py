"""``convert`` of users' subclasses. The oracle is a copy that was not converted."""

import abc
import copy
import io
import pickle
import pickletools

import pytest
import torch
from helpers.pytorch.twins import assert_close, passes
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import rnnl
from rnnl.frontends.torch import Scan, convert, quantize
from rnnl.frontends.torch.support.versions import JOINS_GRAPHS

pytestmark = pytest.mark.filterwarnings("error:convert found", "error:convert leaves")


class Doubling(abc.ABC, nn.RNNBase):
    """A base of the user's that comes before PyTorch's class, with names that rnnl's own modules have too."""

    frozen = _dropout = _form = kernel_devices = "mine"

    def forward(self, x, hx=None):
        y, state = super().forward(x, hx)
        return 2 * y, state


class OwnLSTM(Doubling, nn.LSTM):
    def permute_hidden(self, hx, permutation):
        return hx[0] + 1, hx[1]


class OwnGRU(nn.GRU):
    pass


class OwnRNN(Doubling, nn.RNN):
    pass


class OwnLSTMCell(nn.LSTMCell):
    pass


class OwnGRUCell(nn.GRUCell):
    pass


class OwnRNNCell(nn.RNNCell):
    def __reduce__(self):
        return type(self), (self.input_size, self.hidden_size), self.__dict__


class Scaling(nn.GRU):
    def __init_subclass__(cls, scale=1):
        cls.scale = scale

    def forward(self, x):
        return super().forward(self.scale * x)


class WithKeyword(Scaling, scale=3):
    pass


class Wrapping(type):
    def __init__(cls, *arguments):
        forward = cls.forward
        cls.forward = lambda self, x: forward(self, 2 * x)


class Wrapped(Scaling, metaclass=Wrapping):
    pass


class NamesItsClass(nn.GRUCell):
    def __init__(self, *sizes):
        super(self.__class__, self).__init__(*sizes)
        self.kind = None

    def __getstate__(self):
        return vars(self) | {"kind": type(self)}


KINDS = OwnLSTM, OwnGRU, OwnRNN, OwnLSTMCell, OwnGRUCell, OwnRNNCell, WithKeyword, Wrapped, NamesItsClass


def case(kind):
    torch.manual_seed(0)
    oracle = kind(5, 7)
    x = torch.randn(3, 5) if isinstance(oracle, nn.RNNCellBase) else torch.randn(4, 3, 5)
    return convert(copy.deepcopy(oracle)), oracle, x


def results(module, x):
    outputs = tree_leaves(module(x))
    return [*outputs, *torch.autograd.grad(sum(y.sin().sum() for y in outputs), list(module.parameters()))]


def check(module, oracle, x, on_rnnl=True):
    with passes() as seen:
        assert_close(results(module, x), results(oracle, x))
    assert [name for name, _ in seen] == ["train", "backward"] * on_rnnl


@pytest.mark.parametrize("kind", KINDS)
def test_a_subclass_keeps_its_code_and_attributes(kind):
    module, oracle, x = case(kind)
    before, converted = rnnl.usage(), type(module)
    check(convert(module, freeze=True), oracle, x)
    assert type(module) is converted and isinstance(module, kind) and repr(module) == repr(oracle)
    assert dir(module) == dir(oracle) and getattr(module, "frozen", "mine") == "mine"
    assert rnnl.usage() == before
    check(convert(module, devices=("cuda",)), oracle, x, on_rnnl=False)
    assert type(convert(module)) is converted


@pytest.mark.parametrize("kind", KINDS)
def test_copies_stay_converted(kind):
    module, oracle, x = case(kind)
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    copies = [copy.copy(module), copy.deepcopy(module), torch.load(file, weights_only=False)]
    for each in (*copies, *(pickle.loads(pickle.dumps(module, protocol)) for protocol in (0, 5))):
        assert type(each) is type(module)
        check(each, oracle, x)
    names = [argument for _, argument, _ in pickletools.genops(pickle.dumps(module, 2)) if "rnnl." in str(argument)]
    assert names == ["rnnl.frontends.torch restore_subclass"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_class_makes_new_modules(kind):
    module, oracle, x = case(kind)
    new = type(module)(5, 7)
    new.load_state_dict(oracle.state_dict())
    check(new, oracle, x)


class ByAttribute(nn.GRU):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


class ByType(nn.GRU):
    @torch.enable_grad()
    def forward(self, x):
        return super(type(self), self).forward(x)


class ByVariable(nn.GRU):
    def forward(self, x):
        kind = type(self)
        return super(kind, self).forward(x)


class ByName(nn.GRU):
    def forward(self, x):
        return nn.GRU.forward(self, x)


@pytest.mark.parametrize("kind", [ByAttribute, ByType, ByVariable, ByName])
def test_calls_of_the_base_that_cannot_reach_rnnl_still_work_and_are_named(kind):
    with pytest.warns(UserWarning, match=r"convert leaves alone .*forward .*rnnl\.enable"):
        module, oracle, x = case(kind)
    check(module, oracle, x, on_rnnl=False)


def test_a_packed_sequence():
    module, oracle, x = case(OwnGRU)
    packed = pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)
    with passes() as seen:
        (y, h), (want_y, want_h) = module(packed), oracle(packed)
    assert_close([y.data, h], [want_y.data, want_h])
    assert seen


@pytest.mark.parametrize("converts_first", [False, True])
def test_parametrizations(converts_first):
    module, oracle, x = case(OwnLSTM)
    module = module if converts_first else copy.deepcopy(oracle)
    for each in (module, oracle):
        parametrize.register_parametrization(each, "weight_hh_l0", nn.Tanh())
    check(copy.deepcopy(module if converts_first else convert(convert(module))), oracle, x)
    for each in (module, oracle):
        parametrize.remove_parametrizations(each, "weight_hh_l0")
    check(pickle.loads(pickle.dumps(module)), oracle, x)


@pytest.mark.parametrize("kind", [OwnLSTM, OwnGRUCell])
@pytest.mark.parametrize("allows_rnn", [False, True])
def test_torch_compile(kind, allows_rnn):
    torch.compiler.reset()
    module, oracle, x = case(kind)
    with torch._dynamo.config.patch(allow_rnn=allows_rnn):
        compiled = torch.compile(module, backend="aot_eager" if JOINS_GRAPHS else "eager", fullgraph=allows_rnn)
        assert_close(results(compiled, x), results(oracle, x))
        if JOINS_GRAPHS:
            check(compiled, oracle, x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:The tensor attr")
@pytest.mark.parametrize("kind", [OwnLSTM, OwnGRU, OwnLSTMCell])
def test_exports_hold_the_operators_of_stock(kind):
    module, oracle, x = case(kind)
    made = [torch.jit.trace(module, x)]
    if JOINS_GRAPHS or kind is OwnLSTMCell:  # PyTorch 2.5 refuses to export its own layers in this way
        made.append(torch.export.export(module, (x,), strict=False).module())
    made += [torch.jit.script(module)] if kind is OwnLSTMCell else []  # stock scripts no subclass of a layer
    with passes() as seen:
        for each in made:
            assert_close(tree_leaves(each(x)), tree_leaves(oracle(x)))
    assert not seen


def test_from_torch_scan_and_quantize():
    module, oracle, x = case(OwnGRU)
    assert_close([torch.from_numpy(rnnl.from_torch(module)(x.numpy())[0])], [oracle(x)[0]])
    with pytest.raises(rnnl.Unimplemented):
        rnnl.from_torch(case(OwnLSTM)[0])
    with pytest.raises(rnnl.InvalidArguments, match="OwnGRU is a subclass"):
        quantize(module, [x])
    cell, oracle, x = case(OwnGRUCell)
    assert_close([Scan(cell)(x[None], torch.zeros(3, 7))[1]], [oracle(x)])


def test_what_cannot_be_converted_is_named():
    class Final(nn.GRU):
        def __init_subclass__(cls):
            raise TypeError("final")

    patched = OwnGRU(5, 7)
    patched.forward = patched.forward
    with pytest.warns(
        UserWarning, match=r"'0', as no class can be derived from Final \(final\).*'1', as it has a forw"
    ):
        model = convert(nn.ModuleList([Final(5, 7), patched]))
    assert [type(each) for each in model] == [Final, OwnGRU]


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, OwnLSTM, OwnLSTMCell])
def test_vmap_over_weights_and_over_inputs(kind):
    module, oracle, x = case(kind)
    members = [kind(5, 7) for _ in range(3)]
    stacked, _ = torch.func.stack_module_state(members)
    y = torch.vmap(lambda weights: torch.func.functional_call(module, weights, (x,))[0])(stacked)
    assert_close([y], [torch.stack([member(x)[0] for member in members])])
    y = torch.vmap(lambda x: module(x)[0])(torch.stack([x, -x]))
    assert_close([y], [torch.stack([oracle(x)[0], oracle(-x)[0]])])
