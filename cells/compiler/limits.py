"""How much code a cell may need. LLVM's time grows with it, and faster than it within one kernel."""

from __future__ import annotations

from rnnl.base.errors import TooLarge
from rnnl.cells.compiler.program import Kernel, Stage

MAX_CODE = 25_000  # in instructions, over the distinct kernels of all three passes
MAX_RUNS = 10_000  # the slices that one value is put together from
_FOR_EACH_KERNEL = 100  # what an empty one takes to compile


class Budget:
    """Counts each kernel once, as equal ones share their compiled code."""

    def __init__(self) -> None:
        self._kernels: set[Kernel] = set()
        self.spent = 0

    def spend(self, stage: Stage) -> None:
        """Count a stage's kernel, and refuse the cell once its kernels are too large."""
        kernel = stage.kernel
        if kernel and kernel not in self._kernels:
            self._kernels.add(kernel)
            self.spent += _FOR_EACH_KERNEL + sum(op.traits.size or op.traits.cost for op, _, _ in kernel.code)
            self.spent += (len(kernel.ports) // 8) ** 2  # their addresses all compete for registers
        if self.spent > MAX_CODE:
            raise TooLarge(f"its kernels have more than {MAX_CODE} instructions")
