"""The last vector of a row of f32, of which only the first lanes lie in memory. The others are read as zeros."""

from __future__ import annotations

from rnnl.engines.cpu.codegen.emit import F32, I32, VOID, Value, suffix, vector


class Tail:
    def __init__(self, real: Value) -> None:
        """``real`` is true in those lanes."""
        self._f, self._real, self._type = real.function, real, vector(F32, real.type.count)

    def load(self, address: Value) -> Value:
        raise NotImplementedError

    def store(self, address: Value, value: Value) -> None:
        raise NotImplementedError

    def fetch(self, whole: Value, address: Value) -> None:
        """Copy the tail to a place with room for a whole vector."""
        whole.store(self.load(address))

    def put(self, address: Value, whole: Value) -> None:
        self.store(address, whole.load(self._type))


class Masked(Tail):
    def load(self, address: Value) -> Value:
        options = self._f.constant(I32, 1), self._real, self._f.constant(self._type, 0)
        return self._f.call(f"llvm.masked.load.{suffix(self._type)}.p0", self._type, address, *options)

    def store(self, address: Value, value: Value) -> None:
        options = self._f.constant(I32, 1), self._real
        self._f.call(f"llvm.masked.store.{suffix(self._type)}.p0", VOID, value, address, *options)


class Unmasked(Tail):
    """A tail for a set without masks, on which LLVM would test and branch for every lane."""

    def __init__(self, count: Value, real: Value) -> None:
        """``count`` is at least 1, and for ``fetch`` and ``put`` less than the lanes."""
        super().__init__(real)
        self._count = count

    def load(self, address: Value) -> Value:
        value = self._f.constant(self._type, 0)
        for lane in range(self._type.count):
            value = self._f.emit("insert_element", value, self._nearest(address, lane).load(F32), I32(lane))
        return self._real.select(value, 0)

    def store(self, address: Value, value: Value) -> None:
        for lane in reversed(range(self._type.count)):  # so the last real lane overwrites those after it
            self._nearest(address, lane).store(self._f.emit("extract_element", value, I32(lane)))

    def fetch(self, whole: Value, address: Value) -> None:
        whole.store(self._f.constant(self._type, 0))
        self.put(whole, address)

    def put(self, address: Value, whole: Value) -> None:
        """A piece for each bit of the count."""
        size = self._type.count
        while size := size // 2:
            with self._f.when((self._count & size) > 0):
                offset = (self._count & -2 * size) * 4
                (address + offset).store((whole + offset).load(vector(F32, size)))

    def _nearest(self, address: Value, lane: int) -> Value:
        return address + (self._count - 1).at_most(lane) * 4 if lane else address
