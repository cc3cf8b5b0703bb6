"""Runs compiled PTX on the CPU, and raises `Fault` for what a GPU would get wrong in silence.

`program` turns the text into a table of instructions. `scheduler` runs that table, a warp at a time, in native code
that is compiled once for all kernels: `arithmetic` supplies a 32-lane function for each opcode, `memory` the checked
accesses and `matrix` the tensor cores.

It shows neither speed nor memory ordering. Approximate instructions and `mma` are close to a GPU's, not bit-exact.
Blocks run one after another, so none may wait for another. Device functions must have been inlined.
"""

from .device import Device
from .program import Fault

__all__ = ["Device", "Fault"]
