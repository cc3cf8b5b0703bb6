"""Links an exported object into a shared library, and calls it as a C program would."""

import ctypes
import functools
import platform
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rnnl
from helpers import optional
from helpers.paths import ROOT

CAN_LINK = platform.system() == "Linux" and shutil.which("cc")
needs_a_linker = pytest.mark.skipif(not CAN_LINK, reason="needs Linux and cc")
IS_X86 = platform.machine() == "x86_64"


def linked(stem):
    subprocess.run(["cc", "-shared", f"{stem}.o", "-o", f"{stem}.so"], check=True)
    return f"{stem}.so"


class Exported:
    """The library of a stem. Its fields and its statuses are read from the header."""

    def __init__(self, stem):
        name, self.header = Path(stem).name, Path(f"{stem}.h").read_text()
        self.fields = re.findall(r"(?:float|int32_t) \*(\w+);", self.header)
        self.statuses = re.findall(rf"^    {name}_([A-Z_]+),?$", self.header, re.MULTILINE)
        self.library = ctypes.CDLL(linked(stem))
        word, text = ctypes.c_int64, ctypes.c_char_p
        types = {"context_size": (word, 2), "init": (ctypes.c_int, 4), "run": (ctypes.c_int, 4), "isa": (text, 1)}
        for function, (result, count) in (types | {"error": (text, 1)}).items():
            setattr(self, function, ctypes.CFUNCTYPE(result, *[word] * count)((f"{name}_{function}", self.library)))

    def context(self, steps, batch, offset=3):
        """Memory that is misaligned and dirty, between guards."""
        size = self.context_size(steps, batch)
        memory = np.full(size + 2 * offset, 0xAB, np.uint8)[offset:-offset]
        assert self.init(memory.ctypes.data, size, steps, batch) == 0
        return memory

    def status(self, context, steps, batch, **arrays):
        assert arrays.keys() <= {*self.fields}
        pointers = np.array([arrays[name].ctypes.data if name in arrays else 0 for name in self.fields], np.int64)
        status = self.run(context.ctypes.data, steps, batch, pointers.ctypes.data)
        assert context.base[0] == context.base[-1] == 0xAB
        return self.statuses[status]

    def __call__(self, steps, batch, context=None, **arrays):
        """The arrays after a run on copies of them."""
        types = {name: np.int32 if name == "lengths" else np.float32 for name in arrays}
        arrays = {name: np.array(array, types[name], order="C") for name, array in arrays.items() if array is not None}
        assert self.status(self.context(steps, batch) if context is None else context, steps, batch, **arrays) == "OK"
        return arrays


@functools.cache
def speaker(is_int8):
    """resemblyzer's LSTM, and the frames of some real speech."""
    example = runpy.run_path(str(ROOT / "examples/speakers.py"))
    x = example["pieces"](example["read_wav"](sorted(optional.speech_folder().glob("*/*.wav"))[0]))
    model = rnnl.from_torch(optional.package_file("resemblyzer", "resemblyzer/pretrained.pt"))
    return rnnl.quantize(model, [x]) if is_int8 else model, x[:, :1].astype("f4")


def listener(folder, compiler="cc", *flags):
    """examples/speaker.c, built on the export in a folder."""
    source, program = ROOT / "examples/speaker.c", folder / "speaker"
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", *flags]
    subprocess.run([compiler, *strict, "-I", folder, source, folder / "speaker.o", "-o", program], check=True)
    return program


def heard(command, x):
    """What that program prints for some frames, with an empty environment: the state, and the instruction set."""
    done = subprocess.run(command, input=x.tobytes(), env={}, capture_output=True, timeout=200)
    return np.array(done.stdout.split(), "f4"), done.stderr.decode().strip()
