"""The record of a call of dropout."""

import ctypes

from rnnl.descriptors.memory_desc import MAX_RANK
from rnnl.engines.cpu.abi.fields import Record
from rnnl.engines.cpu.abi.records import Axis

RUN = 512  # elements whose words are drawn at a time

_NUMBERS = ("dst", "src", "elements", "by_task", "seed", "offset", "threshold", "scale_bits", "rank")


class DropoutJob(Record):
    _fields_ = (*((name, ctypes.c_int64) for name in _NUMBERS), ("axes", Axis * MAX_RANK))  # innermost first
