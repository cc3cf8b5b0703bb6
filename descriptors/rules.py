"""The rules that the tensors of an RNN descriptor must meet together."""

from collections.abc import Mapping

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.cells.builtin import CELLS
from rnnl.cells.kinds import CellKind
from rnnl.descriptors.enums import Direction
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.tensors import (
    MATRICES,
    OPTIONAL,
    REQUIRED,
    SYMBOLS,
    TENSORS,
    VALIDITY,
    Sizes,
    gradient_name,
    kind_of,
    with_gradients,
)

Tensors = Mapping[str, MemoryDesc]

_RESULTS = ("dst_layer", "dst_iter", "dst_iter_c")


def tensor_names(cell: CellKind, backward: bool) -> list[str]:
    """The names of all the tensors that a descriptor of this kind may hold, in the order of the arguments."""
    names = [name for name in TENSORS if name in (*REQUIRED, *OPTIONAL, *CELLS[cell].required, *CELLS[cell].optional)]
    return with_gradients(names) if backward else names


def check_presence(cell: CellKind, backward: bool, tensors: Tensors) -> None:
    for name in REQUIRED + CELLS[cell].required:
        if name not in tensors:
            raise mismatch(name, f"a MemoryDesc, as {cell} requires it", "none")
    if not any(name in tensors for name in _RESULTS):
        raise mismatch("dst_layer", "a MemoryDesc, or else a final state: the pass has no output", "none")
    if backward:
        _check_gradients(tensors)
    check_validity(tensors)


def _check_gradients(tensors: Tensors) -> None:
    """Each tensor has a gradient, but for the layer's input, its output, and all the weights together."""
    weights = [name for name in TENSORS if name in tensors and kind_of(name).is_weight]
    spared = ["src_layer", "dst_layer"]
    if not any(gradient_name(name) in tensors for name in weights):
        spared += weights
    for name in TENSORS:
        gradient = gradient_name(name)
        if gradient in tensors and name not in tensors:
            raise mismatch(name, f"a MemoryDesc, as it goes together with {gradient}", "none")
        if name in tensors and gradient not in tensors and name not in (*spared, *VALIDITY):
            others = " and the other weights' gradients" if name in weights else ""
            raise mismatch(gradient, f"a MemoryDesc, as it goes together with {name}{others}", "none")
    if not any(gradient_name(name) in tensors for name in TENSORS if name not in _RESULTS):
        raise mismatch("diff_src_layer", "a MemoryDesc, or else another gradient: the pass has no output", "none")


def check_validity(tensors: Tensors) -> None:
    if "seq_lengths" in tensors and "mask" in tensors:
        raise mismatch("seq_lengths and mask", "at most one of them", "both")
    for name, data_type in VALIDITY.items():
        if name in tensors and tensors[name].data_type != data_type:
            raise mismatch(name, f"data type {data_type}", tensors[name].data_type)


def checked_sizes(cell: CellKind, direction: Direction, tensors: Tensors) -> Sizes:
    """The sizes that the input and the weights imply. Raises if any tensor disagrees with them."""
    for name, desc in tensors.items():
        _check_axes(name, desc.dims)
    steps, batch, channels = tensors["src_layer"].dims
    layers, *_, hidden = tensors["weights_layer"].dims
    state = tensors["weights_projection"].dims[-1] if "weights_projection" in tensors else hidden
    # One step never feeds its h back, so the initial one may be of another width, unless the cell mixes it in.
    free_initial = steps in (0, 1) and not CELLS[cell].mixes_h
    sizes = Sizes(
        steps=steps,
        batch=batch,
        layers=layers,
        directions=2 if direction.startswith("bidirectional") else 1,
        gates=CELLS[cell].gates,
        bias_rows=CELLS[cell].gates if "bias_iter" in tensors else CELLS[cell].bias_rows,
        input=channels,
        initial=tensors["weights_iter"].dims[2] if free_initial else state,
        hidden=hidden,
        state=state,
        output=2 * state if direction == "bidirectional_concat" else state,
    )
    deciding = (*MATRICES, "weights_peephole")  # the other dims follow from theirs, so they are blamed first
    for name in sorted(tensors, key=lambda name: name not in deciding):
        if tensors[name].dims != sizes.dims(name):
            expected = f"dims {_symbols(name)} = {sizes.dims(name)} for a {direction} {cell}"
            raise mismatch(name, f"{expected} with src_layer {tensors['src_layer'].dims}", tensors[name].dims)
    if layers > 1 and channels != state:
        raise mismatch("src_layer", f"SLC = DIC = {state}, as {layers} layers share one weights_layer shape", channels)
    if steps == 0 and sizes.initial != state:
        raise mismatch("weights_iter", f"SIC = DIC = {state}, as T = 0 hands the initial state on", sizes.initial)
    if "attention" in tensors and layers != 1:
        raise mismatch("weights_layer", f"L = 1 for {cell}", f"{layers} layers")
    if "attention" in tensors and direction != "left2right":
        raise mismatch("direction", f"left2right for {cell}", direction)
    return sizes


def _symbols(name: str) -> str:
    return f"({', '.join(SYMBOLS.get(str(axis), str(axis)) for axis in kind_of(name).axes)})"


def _check_axes(name: str, dims: tuple[int, ...]) -> None:
    axes = kind_of(name).axes
    if len(dims) != len(axes):
        raise mismatch(name, f"{len(axes)} dims {_symbols(name)}", dims)
    if any(dim < 1 for axis, dim in zip(axes, dims) if axis not in ("steps", "batch")):
        raise InvalidArguments(
            f"{name}: expected positive dims {_symbols(name)}, of which only T and N may be 0 or {RUNTIME_DIM!r}, "
            f"got {dims}"
        )
