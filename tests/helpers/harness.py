"""Runs a Problem through the public API, on guarded buffers, and compares it with the oracle."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np

import rnnl
from helpers import formats, oracle
from helpers.layouts import LAYOUTS, guarded, memory_desc
from helpers.problems import OPTIONS, PARAMETERS, Problem

REFERENCE = "ref"
THREADS = (1, 2, 3, 7, 64)
WEIGHT_GRADIENTS = tuple(f"diff_{name}" for name in PARAMETERS)
# Of outputs and of gradients, as a share of a tensor's largest element or of 1, whichever is more.
TOLERANCES = {"f32": (1e-5, 5e-5), "bf16": (2e-2, 3e-2), "f16": (3e-3, 4e-3)}


@dataclass(frozen=True)
class Setup:
    """How a problem is run. None of it may change the results by more than rounding."""

    isa: str  # the implementation is "<engine>:<isa>"
    engine: str = "cpu"
    threads: int = 2
    layout: str = "any"  # one of LAYOUTS, or "mixed" for a seeded layout and offset for each tensor and pass
    layouts: dict = field(default_factory=dict)  # exceptions, by tensor
    offset: int = 0  # bytes past a cache line
    runtime_dims: bool = False
    checkpoint: int = 0
    user_scratchpad: bool = True
    overwrite: bool = False
    fpmath: str = "strict"
    seed: int = 0

    def placement(self, name, prop):
        """The layout and the offset of one argument."""
        layout, offset = self.layout, self.offset
        if layout == "mixed":
            draw = zlib.crc32(f"{self.seed} {name} {prop}".encode()) >> 8
            layout, offset = LAYOUTS[draw % len(LAYOUTS)], (0, 0, 4, 36, 1)[draw // len(LAYOUTS) % 5]
        return self.layouts.get(name, layout), offset


def random_options(seed):
    """Seeded keywords for a Setup."""
    rng = np.random.default_rng([2, seed])
    return {
        "threads": int(rng.choice([1, 2, 2, 3, 7])),
        "layout": str(rng.choice(["any", "plain", "mixed", "mixed"])),
        "runtime_dims": bool(rng.random() < 0.25),
        "checkpoint": int(rng.choice([0, 0, 0, 1, 2, 5])),
        "user_scratchpad": bool(rng.random() < 0.7),
        "overwrite": bool(rng.random() < 0.5),
        "seed": seed,
    }


def tensor_descs(problem, prop="forward_inference", setup=None):
    setup = setup or Setup(REFERENCE)
    shaped = replace(problem, steps=rnnl.RUNTIME_DIM, batch=rnnl.RUNTIME_DIM) if setup.runtime_dims else problem
    return {
        name: memory_desc(name, dims, problem.type_of(name), setup.placement(name, prop)[0])
        for name, dims in shaped.dims(prop == "backward").items()
    }


def describe(problem, prop="forward_inference", setup=None, **changes):
    """The problem's RnnDesc. ``changes`` replace keywords of the constructor."""
    flags = ["masked_output_repeat"] if problem.repeat else []
    flags += ["diff_weights_overwrite"] if setup and setup.overwrite and prop == "backward" else []
    keywords = tensor_descs(problem, prop, setup) | {"flags": flags}
    keywords |= {name: getattr(problem, name) for name in OPTIONS if getattr(problem, name)}
    constructor = getattr(rnnl, f"{problem.cell}_{prop.partition('_')[0]}_desc")
    if problem.cell == "vanilla_rnn":
        return constructor(prop, keywords.pop("activation", None), problem.direction, **keywords | changes)
    return constructor(prop, problem.direction, **keywords | changes)


def candidates(pd):
    """``pd`` and those after it."""
    while pd is not None:
        yield pd
        pd = pd.next_impl()


def host_isas(data_type="f32"):
    """The instruction sets of this host that have tiles of their own for a type, best first. Nothing is compiled."""
    probe = Problem("lstm", data_type=data_type)
    first = rnnl.PrimitiveDesc(describe(probe), rnnl.Engine("cpu"))
    return [pd.impl_info.removeprefix("cpu:") for pd in candidates(first) if REFERENCE not in pd.impl_info]


def primitive_desc(problem, prop, setup, hint=None):
    """The primitive descriptor of exactly the implementation that ``setup`` names."""
    attr = formats.attributes(problem)
    attr.set_fpmath_mode(setup.fpmath)
    attr.set_scratchpad_mode("user" if setup.user_scratchpad else "library")
    if prop != "forward_inference" and hint is None:
        attr.set_checkpoint_interval(setup.checkpoint)
    engine = rnnl.Engine(setup.engine, threads=setup.threads)
    wanted, offered = f"{setup.engine}:{setup.isa}", []
    for pd in candidates(rnnl.PrimitiveDesc(describe(problem, prop, setup), engine, attr, hint=hint)):
        if pd.impl_info == wanted:
            return pd
        offered.append(pd.impl_info)
    raise AssertionError(f"{wanted} does not take {prop} of {problem}; only {offered} do")


class Pass:
    """One primitive. With runtime dims, T and N are those of the data that it is given."""

    def __init__(self, problem, prop, setup, hint=None):
        self.problem, self.prop, self.setup = problem, prop, setup
        self.pd = primitive_desc(problem, prop, setup, hint)
        self.primitive, self.stream = rnnl.Primitive(self.pd), rnnl.Stream(self.pd.engine)
        self.results = problem.gradients() if prop == "backward" else problem.outputs()

    def arg_descs(self, data):
        steps, batch, _ = data["src_layer"].shape
        return {name: self.pd.arg_desc(name, steps=steps, batch=batch) for name in self.pd.args}

    def memories(self, data):
        """Arguments without guards, for large problems: the inputs filled from ``data``, the rest zeroed."""
        args = {name: rnnl.Memory(desc, self.pd.engine) for name, desc in self.arg_descs(data).items()}
        for name in args.keys() & data.keys() - set(self.results):
            rnnl.reorder(data[name], args[name], attr=self.pd.attr, arg=name)
        return args

    def prepare(self, data, workspace=None):
        return Call(self, data, workspace)


class Call:
    """Guarded arguments for a Pass. Whatever it is to overwrite starts as NaN."""

    def __init__(self, owner, data, workspace=None):
        self.owner, self.buffers = owner, {"workspace": workspace} if workspace else {}
        self._written = {*owner.results, "scratchpad", *(["workspace"] if owner.prop == "forward_training" else [])}
        for name, desc in owner.arg_descs(data).items():
            if name in self.buffers:
                continue
            buffer = self.buffers[name] = guarded(desc, owner.pd.engine, owner.setup.placement(name, owner.prop)[1])
            if name in WEIGHT_GRADIENTS and not owner.setup.overwrite:
                rnnl.reorder(np.zeros(desc.dims), buffer.memory)
            elif name not in self._written and name != "workspace":
                rnnl.reorder(data[name], buffer.memory, attr=owner.pd.attr, arg=name)
        self.args = {name: buffer.memory for name, buffer in self.buffers.items()}

    def write(self, data):
        """Change inputs in place."""
        for name in data.keys() & self.args.keys() - self._written:
            rnnl.reorder(data[name], self.args[name], attr=self.owner.pd.attr, arg=name)

    def bind(self):
        return self.owner.primitive.bind(self.owner.stream, self.args)

    def run(self, bound=None):
        """Execute, or call ``bound``; check that nothing else was written; return copies of the results."""
        self._execute(bound, self.args)
        for name, buffer in self.buffers.items():
            if name in self._written:
                assert buffer.guards_are_intact(), f"{self.owner.pd} wrote outside {name}"
            else:
                assert buffer.is_unchanged(), f"{self.owner.pd} changed its input {name}"
        return self.results()

    def results(self):
        return {name: self.buffers[name].read() for name in self.owner.results}

    def refusal(self, bound=None, without=(), **changes):
        """The message of the InvalidArguments that these changed arguments must raise before any byte is written."""
        try:
            self._execute(bound, {name: arg for name, arg in (self.args | changes).items() if name not in without})
        except rnnl.InvalidArguments as error:
            written = [name for name, buffer in self.buffers.items() if not buffer.is_unchanged()]
            assert not written, f"{written} changed before: {error}"
            return str(error)
        raise AssertionError("the arguments were accepted")

    def _execute(self, bound, args):
        for buffer in self.buffers.values():
            buffer.remember()
        if bound:
            bound()
        else:
            self.owner.primitive.execute(self.owner.stream, args)
        self.owner.stream.wait()


def inference_call(problem, isa, data=None, **options):
    return Pass(problem, "forward_inference", Setup(isa, **options)).prepare(data or problem.data())


def training_calls(problem, isa, data=None, **options):
    """A forward_training Call that has run, and the backward Call on its workspace, which has not."""
    data, setup = data or problem.data(), Setup(isa, **options)
    forward = Pass(problem, "forward_training", setup).prepare(data)
    outputs = forward.run()
    backward = Pass(problem, "backward", setup, hint=forward.owner.pd)
    return forward, backward.prepare(data | outputs, forward.buffers["workspace"])


def infer(problem, isa, data=None, **options):
    """The outputs of inference, by name. ``options`` are the fields of Setup."""
    return inference_call(problem, isa, data, **options).run()


def train(problem, isa, data=None, **options):
    """The outputs of forward_training and the gradients of backward, by name."""
    forward, backward = training_calls(problem, isa, data, **options)
    return forward.results() | backward.run()


def check(problem, isa, data=None, **options):
    """Compare all three passes with the oracle, and return the results of training."""
    data = data or problem.data()
    expected, context = oracle.train(problem, data), f"{problem} on {isa} with {options}"
    assert_close(infer(problem, isa, data, **options), expected, f"inference of {context}", problem.data_type)
    results = train(problem, isa, data, **options)
    assert results.keys() == expected.keys()
    assert_close(results, expected, f"training of {context}", problem.data_type)
    return results


def assert_close(results, expected, context="", data_type="f32"):
    """Each of ``results`` is finite, and equal to its namesake in ``expected`` but for rounding."""
    assert results
    for name, value in results.items():
        want = expected[name]
        assert value.shape == want.shape, f"{name} of {context}"
        limit = TOLERANCES[data_type][name.startswith("diff_")] * max(1.0, np.abs(want).max(initial=0))
        value = value.astype(np.float64)
        with np.errstate(invalid="ignore"):
            wrong = ~(np.abs(value - want) <= limit) | ~np.isfinite(value)
        assert not wrong.any(), _report(name, wrong, value, want, context)


def check_int8(problem, isa, data=None, **options):
    """Compare inference with the oracle, and return its results.

    A last-bit difference can move a rounding by one step, which then spreads along its row. So every element must be
    within a few steps, and most rows must agree as closely as f32 would.
    """
    data = data or problem.data()
    results, expected = infer(problem, isa, data, **options), oracle.forward(problem, data)
    step = 1 / formats.qparams(problem).scale if problem.data_type in formats.STATIC else 1 / 127
    for name, value in results.items():
        want, context = expected[name], f"{problem} on {isa} with {options}"
        unit = 1 if value.dtype.kind in "iu" else step * max(1, np.abs(want).max(initial=0))
        error = np.abs(value - want) / unit
        assert (error <= 3.01).all(), _report(name, ~(error <= 3.01), value, want, context)
        inexact = (error > 2e-3).swapaxes(0, -2).reshape(problem.batch, -1).any(1) if error.size else error
        assert inexact.sum() <= 1 + problem.batch // 3, _report(name, error > 2e-3, value, want, context)
    return results


def assert_identical(results, expected, context=""):
    """Each of ``results`` has the bits of its namesake in ``expected``."""
    assert results
    for name, value in results.items():
        want, bits = expected[name], f"u{value.itemsize}"
        assert (value.shape, value.dtype) == (want.shape, want.dtype), f"{name} of {context}"
        wrong = value.view(bits) != want.view(bits)
        assert not wrong.any(), _report(name, wrong, value, want, context)


def without_weight_gradients(results):
    return {name: value for name, value in results.items() if name not in WEIGHT_GRADIENTS}


def _report(name, wrong, value, want, context):
    places = np.argwhere(wrong)
    first = tuple(places[0].tolist())
    return (
        f"{name} {value.shape}: {len(places)} elements differ, between {places.min(0)} and {places.max(0)}; "
        f"{first} is {value[first]!r}, not {want[first]!r}. {context}"
    )
