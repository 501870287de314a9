"""The OpenMP runtime that torch has loaded, and how generated code enters it.

Linux builds of torch use GNU's interface; those for macOS and Windows use LLVM's and Intel's.
"""

import ctypes
import sys
from abc import ABC, abstractmethod
from functools import cache

import torch

from bitlathe.jit.builder import Builder
from bitlathe.jit.types import I32, I64, U8
from bitlathe.jit.values import Pointer, Value

SLOTS = 8  # addresses that a runtime may ask for

# Windows looks for a symbol in the named library alone, not in those that it depends on.
_LIBRARY = "libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__


class Runtime(ABC):
    """Generated code finds the runtime's functions in `table`, a copy of `addresses`."""

    symbols: tuple[str, ...] = ("omp_get_thread_num", "omp_get_num_threads")

    def __init__(self, library: ctypes.CDLL) -> None:
        found = (ctypes.cast(library[symbol], ctypes.c_void_p).value for symbol in self.symbols)
        self.addresses = [address or 0 for address in found]

    def team(self, v: Builder, table: Pointer) -> tuple[Value, Value]:
        """This thread's number and the team's size, which may be less than was asked for."""
        thread, threads = (self._ask(v, table, symbol).to(I64) for symbol in Runtime.symbols)
        return thread, threads

    @abstractmethod
    def fork(self, v: Builder, table: Pointer, function: str, job: Pointer, threads: Value) -> None:
        """Have a team call `function`, which gets the job back from `job_of`."""

    @abstractmethod
    def job_of(self, v: Builder) -> Pointer: ...

    @abstractmethod
    def barrier(self, v: Builder, table: Pointer) -> None: ...

    def _function(self, v: Builder, table: Pointer, symbol: str) -> str:
        return v.pointer((table + self.symbols.index(symbol)).load(), U8).name

    def _ask(self, v: Builder, table: Pointer, symbol: str, operands: object = "") -> Value:
        return v.emit(I32, 1, f"call i32 {self._function(v, table, symbol)}({operands})")


class Gnu(Runtime):
    symbols = (*Runtime.symbols, "GOMP_parallel", "GOMP_barrier")

    def fork(self, v: Builder, table: Pointer, function: str, job: Pointer, threads: Value) -> None:
        parallel = self._function(v, table, "GOMP_parallel")
        v.write(f"call void {parallel}(ptr @{function}, {job}, {threads.to(I32)}, i32 0)")

    def job_of(self, v: Builder) -> Pointer:
        return v.arguments

    def barrier(self, v: Builder, table: Pointer) -> None:
        v.write(f"call void {self._function(v, table, 'GOMP_barrier')}()")


class _Location(ctypes.Structure):
    _fields_ = (("flags", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


class Kmp(Runtime):
    symbols = (
        *Runtime.symbols,
        "__kmpc_global_thread_num",
        "__kmpc_push_num_threads",
        "__kmpc_fork_call",
        "__kmpc_barrier",
    )
    _LOCATION = _Location((0, 2, 0, 0), b";bitlathe;launch;0;0;;")  # every call wants one

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library)
        self.addresses.append(ctypes.addressof(self._LOCATION))

    def fork(self, v: Builder, table: Pointer, function: str, job: Pointer, threads: Value) -> None:
        location, caller = self._caller(v, table)
        push = self._function(v, table, "__kmpc_push_num_threads")
        v.write(f"call void {push}({location}, {caller}, {threads.to(I32)})")
        fork = self._function(v, table, "__kmpc_fork_call")
        v.write(f"call void (ptr, i32, ptr, ...) {fork}({location}, i32 1, ptr @{function}, {job})")

    def job_of(self, v: Builder) -> Pointer:
        return v.pointer(v.threads, I64)  # the third parameter, after two thread numbers

    def barrier(self, v: Builder, table: Pointer) -> None:
        location, caller = self._caller(v, table)
        v.write(f"call void {self._function(v, table, '__kmpc_barrier')}({location}, {caller})")

    def _caller(self, v: Builder, table: Pointer) -> tuple[Pointer, Value]:
        location = v.pointer((table + len(self.symbols)).load(), U8)
        return location, self._ask(v, table, "__kmpc_global_thread_num", location)


@cache
def runtime() -> Runtime | None:
    """None if torch has no OpenMP; kernels then run on the calling thread."""
    for kind in (Gnu, Kmp):
        try:
            return kind(ctypes.CDLL(_LIBRARY))
        except (OSError, AttributeError):
            continue
    return None
