"""Problem: what is computed, with seeded data for it. How it is run is a harness.Setup."""

from dataclasses import dataclass, fields

import numpy as np

from helpers import formats

VALIDITY = {"seq_lengths": "s32", "mask": "u8", "resets": "u8"}
PARAMETERS = ("weights_layer", "weights_iter", "weights_peephole", "weights_projection", "bias")
DIRECTIONS = ("left2right", "right2left", "bidirectional_concat", "bidirectional_sum")
CELLS = ("vanilla_rnn", "lstm", "gru", "lbr_gru", "augru", "lbr_augru")
OPTIONS = (
    "activation",
    "gate_activation",
    "output_activation",
    "alpha",
    "clip",
    "cell_clip",
    "proj_clip",
    "input_forget",
)

# Every distinct cell function. `make` gives a projection its width.
VARIANTS = {
    "tanh": {"cell": "vanilla_rnn", "activation": "tanh"},
    "logistic": {"cell": "vanilla_rnn", "activation": "logistic"},
    "relu": {"cell": "vanilla_rnn", "activation": "relu", "alpha": 0.25},
    "lstm": {"cell": "lstm"},
    "peephole": {"cell": "lstm", "peephole": True},
    "projection": {"cell": "lstm"},
    "peephole_projection": {"cell": "lstm", "peephole": True},
    **{cell: {"cell": cell} for cell in CELLS[2:]},
}
# Without relu, whose gradient jumps at 0: among millions of sums, f32 and float64 will disagree on a sign.
SMOOTH = tuple(variant for variant in VARIANTS if variant != "relu")
# Each variant with each direction that it may have.
KINDS = tuple((v, d) for v in VARIANTS for d in DIRECTIONS if "augru" not in v or d == "left2right")


@dataclass(frozen=True, repr=False)
class Problem:
    cell: str
    direction: str = "left2right"
    steps: int = 5
    batch: int = 3
    input: int = 7
    hidden: int = 19
    layers: int = 1
    projection: int = 0  # DIC, if there is a projection
    initial: int = 0  # SIC, if it differs from DIC
    peephole: bool = False
    bias: bool = True
    src_iter: bool = True
    dst_iter: bool = True
    validity: str | None = None  # "seq_lengths" or "mask"
    repeat: bool = False
    resets: bool = False
    activation: str | None = None
    gate_activation: str | None = None
    output_activation: str | None = None
    clip: float | None = None
    cell_clip: float | None = None
    proj_clip: float | None = None
    input_forget: bool = False
    alpha: float = 0.0
    data_type: str = "f32"  # see formats
    other_type: tuple = ()  # tensors that are f32 in spite of int8, or bf16 or f16 though they need not be
    qparams: formats.Qparams | None = None
    seed: int = 0

    def __repr__(self):
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return f"Problem({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def directions(self):
        return 2 if self.direction.startswith("bidirectional") else 1

    @property
    def gates(self):
        return {"vanilla_rnn": 1, "lstm": 4}.get(self.cell, 3)

    @property
    def bias_rows(self):
        return self.gates + self.cell.startswith("lbr")

    @property
    def state(self):
        return self.projection or self.hidden

    def dims(self, backward=False):
        """The logical dims of each tensor that is present."""
        t, n, h, stack = self.steps, self.batch, self.hidden, (self.layers, self.directions)
        lstm, initial = self.cell == "lstm", self.initial or self.state
        table = {
            "src_layer": (t, n, self.input),
            "src_iter": self.src_iter and (*stack, n, initial),
            "src_iter_c": self.src_iter and lstm and (*stack, n, h),
            "attention": self.cell.endswith("augru") and (t, n, 1),
            "seq_lengths": self.validity == "seq_lengths" and (n,),
            "mask": self.validity == "mask" and (t, n),
            "resets": self.resets and (t, n),
            "weights_layer": (*stack, self.input, self.gates, h),
            "weights_iter": (*stack, initial, self.gates, h),
            "weights_peephole": self.peephole and (*stack, 3, h),
            "weights_projection": self.projection and (*stack, h, self.state),
            "bias": self.bias and (*stack, self.bias_rows, h),
            "dst_layer": (t, n, self.state * (2 if self.direction == "bidirectional_concat" else 1)),
            "dst_iter": self.dst_iter and (*stack, n, self.state),
            "dst_iter_c": self.dst_iter and lstm and (*stack, n, h),
        }
        dims = {name: shape for name, shape in table.items() if shape}
        return dims | {f"diff_{name}": shape for name, shape in dims.items() if backward and name not in VALIDITY}

    def inputs(self):
        return [name for name in self.dims() if not name.startswith("dst")]

    def outputs(self):
        return [name for name in self.dims() if name.startswith("dst")]

    def gradients(self):
        return [f"diff_{name}" for name in self.inputs() if name not in VALIDITY]

    def type_of(self, name):
        return VALIDITY.get(name) or formats.type_of(self, name)

    def valid(self, data):
        """Which steps count, as (T, N) booleans."""
        if self.validity == "seq_lengths":
            return np.arange(self.steps)[:, None] < data["seq_lengths"]
        return data["mask"] != 0 if self.validity else np.ones((self.steps, self.batch), bool)

    def cuts(self, data):
        """The resets that count, as (T, N) booleans."""
        given = data["resets"] != 0 if self.resets else np.zeros((self.steps, self.batch), bool)
        return given & self.valid(data) if self.validity == "seq_lengths" else given

    def data(self, **given):
        """Seeded inputs and ``diff_dst_*``, or the ``given`` ones, with NaN wherever nothing may be read."""
        rng, dims, data = np.random.default_rng(self.seed), self.dims(), {}
        for name, shape in dims.items():
            key = f"diff_{name}" if name.startswith("dst") else name
            values = self._random(rng, name, shape)
            data[key] = np.array(given.get(key, values), values.dtype).reshape(shape)
        padding = ~self.valid(data)
        for name in ("src_layer", "attention", *([] if self.repeat else ["diff_dst_layer"])):
            if name in data:
                data[name][padding] = np.nan
        return data

    def _random(self, rng, name, shape):
        if name == "seq_lengths":  # 0 and T are likelier than the rest
            return rng.integers(-1, self.steps + 2, shape).clip(0, self.steps).astype(np.int32)
        if name in ("mask", "resets"):
            return ((rng.random(shape) < (0.65 if name == "mask" else 0.25)) * rng.integers(1, 256, shape)).astype(
                np.uint8
            )
        if name == "attention":
            return rng.random(shape, np.float32)
        # Gains below 1 keep the recurrence contracting, so that rounding errors do not grow with T.
        gain = {"weights_layer": 1.7, "weights_iter": 1.1, "weights_projection": 1.7}.get(name)
        scale = gain / shape[2] ** 0.5 if gain else 0.5 if name in PARAMETERS else 1.0
        return (2 * rng.random(shape, np.float32) - 1) * np.float32(scale)


def make(variant, direction="left2right", **options):
    """A problem of one of the VARIANTS. Options that the variant cannot have give way to legal ones."""
    options = VARIANTS[variant] | {"direction": direction} | options
    hidden = options.get("hidden", Problem.hidden)
    options["projection"] = options.get("projection", 2 * hidden // 3 + 1) if "projection" in variant else 0
    if "augru" in variant:
        options |= {"direction": "left2right", "layers": 1}
    if options.get("layers", 1) > 1:
        options["input"] = options["projection"] or hidden
    return Problem(**options)


def random_problem(seed, variant=None, **fixed):
    """A small problem with every option drawn from ``seed``, apart from the ``fixed`` ones."""
    rng = np.random.default_rng([1, seed])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    widths = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 47, 48, 49)
    variant = variant or pick(*VARIANTS)
    options = {
        "direction": pick(*DIRECTIONS),
        "steps": pick(1, 2, 3, 4, 6, 9, 14),
        "batch": pick(*range(1, 14)),
        "input": pick(*widths),
        "hidden": pick(*widths),
        "projection": pick(*widths),
        "layers": pick(1, 1, 1, 2, 2, 3, 4),
        "bias": pick(True, True, False),
        "src_iter": pick(True, True, False),
        "dst_iter": pick(True, True, False),
        "validity": pick(None, "seq_lengths", "mask"),
        "repeat": pick(False, False, True),
        "alpha": pick(0.0, 0.25, -0.5) if variant == "relu" else 0.0,
        "seed": seed,
    }
    return make(variant, **options | fixed)
