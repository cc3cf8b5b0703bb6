"""macOS. The names and numbers are those of Apple's <sys/sysctl.h>, <sys/proc_info.h> and <time.h>."""

import ctypes
import os
from pathlib import Path

from rnnl.engines.system.base import Caches, Clock, Cores, address
from rnnl.engines.system.posix import Posix

_CLOCK_UPTIME_RAW = 8
_PROC_PIDTBSDINFO, _PROC_BSDINFO_BYTES, _PROC_FLAG_EXEC = 3, 136, 0x4000


class MacOS(Posix):
    def _number(self, *names: str, size: int = 8) -> int:
        """The value of the first known name, or 0. The system writes 32 bits or 64, or a record that begins so."""
        for name in names:
            value = ctypes.create_string_buffer(size)
            length = ctypes.c_size_t(size)
            if not self.libc.sysctlbyname(name.encode(), value, ctypes.byref(length), None, ctypes.c_size_t(0)):
                return int.from_bytes(value.raw[: min(length.value, 8)], "little")
        return 0

    def cores(self) -> Cores:
        total = self._number("hw.physicalcpu") or super().cores().total
        return Cores(total, self._number("hw.perflevel0.physicalcpu") or total)  # level 0 is the fastest

    def caches(self) -> Caches:
        levels = ("l1d", "l2", "l3")
        l1, l2, l3 = (self._number(f"hw.perflevel0.{level}cachesize", f"hw.{level}cachesize") for level in levels)
        if not l3:  # on Apple's own processors, L2 is the last level, and a cluster of cores shares it
            l2, l3 = l2 // max(1, self._number("hw.perflevel0.cpusperl2")), l2
        return Caches(*[size or usual for size, usual in zip((l1, l2, l3), Caches())])

    def memory_bytes(self) -> int:
        return (self._number("hw.memsize") or super().memory_bytes()) + self._number("vm.swapusage", size=32)

    def cache_home(self) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/Library/Caches"))

    def clock(self) -> Clock:
        return Clock(address(self.libc.clock_gettime), _CLOCK_UPTIME_RAW)  # as mach_absolute_time

    def is_forked(self) -> bool:
        info = (ctypes.c_uint32 * (_PROC_BSDINFO_BYTES // 4))()  # its flags come first
        written = self.libc.proc_pidinfo(os.getpid(), _PROC_PIDTBSDINFO, ctypes.c_uint64(0), info, _PROC_BSDINFO_BYTES)
        return written <= 0 or not info[0] & _PROC_FLAG_EXEC
