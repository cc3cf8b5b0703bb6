"""Which well-formed problems the host's back ends take."""

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import packing_of
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import MATRICES, VALIDITY
from rnnl.engines.strips import strips_for


def objection(desc: RnnDesc, attr: Attributes) -> str | None:
    for name, tensor in desc.tensors.items():
        if name not in VALIDITY and tensor.data_type != "f32":
            return f"{name} is {tensor.data_type}, and only f32 is supported"
        if packing_of(tensor) and (name not in MATRICES or packing_of(tensor) != strips_for(desc, attr, name)):
            return f"{name} is packed for another cell or pass: describe it as 'any' or plain, and reorder"
    if attr.quantizes:
        return "quantization attributes do not apply to f32"
    return None
