"""From generators to IR, from IR to machine code, and from machine code to addresses."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch

from bitlathe.jit import cache as disk
from bitlathe.jit import host
from bitlathe.jit.builder import Builder
from bitlathe.jit.fingerprints import fingerprint
from bitlathe.jit.settings import verbose
from bitlathe.jit.targets import Target
from bitlathe.jit.targets.portable import HOST_ARCHITECTURE

Generator = Callable[[Builder], None]

# Generators unroll and vectorize for themselves, so LLVM only tidies and moves invariants.
_TUNING = {"loop_unrolling": False, "loop_vectorization": False, "slp_vectorization": False}
_SPEED_LEVEL = 2

_lock = threading.RLock()
_loaded: dict[str, Any] = {}  # cache key: the tracker that keeps its code mapped
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock mid-compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@dataclass(frozen=True)
class Module:
    """The IR of some functions for one target."""

    target: Target
    functions: tuple[str, ...]
    ir: str

    @classmethod
    def generate(cls, target: Target, generators: Mapping[str, Generator]) -> "Module":
        definitions: list[str] = []
        declarations: dict[str, None] = {}
        for name, generate in generators.items():
            builder = Builder(target)
            generate(builder)
            definitions.append(builder.definition(name))
            declarations.update(builder.declarations)
        return cls(target, tuple(generators), "\n".join([*declarations, *definitions]))

    def assembly(self) -> str:
        with _lock:
            machine = _machine(self.target)
            return str(machine.emit_assembly(self._optimized(machine)))

    def machine_code(self) -> bytes:
        with _lock:
            machine = _machine(self.target)
            return bytes(machine.emit_object(self._optimized(machine)))

    @cached_property
    def key(self) -> str:
        return disk.key_for(_settings(self.target), self.ir)

    def load(self) -> dict[str, int]:
        """Each function's address, valid for the life of the process."""
        return _linked(self.target, self.functions, self.key, self._cached_code)

    def _cached_code(self) -> bytes:
        code = disk.read(self.key)
        if code is None:
            started = time.perf_counter()
            code = self.machine_code()
            disk.write(self.key, code)
            if verbose():
                took = f"{time.perf_counter() - started:.3f} s"
                what = f"{', '.join(self.functions)} for {self.target.name}"
                print(f"bitlathe: compiled {what} in {took}", file=sys.stderr)
        return code

    def _optimized(self, machine: Any) -> Any:
        # A context of its own: the global one belongs to other users of llvmlite, such as numba.
        module = llvm.parse_assembly(self.ir, context=llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=_SPEED_LEVEL)
        for option, value in _TUNING.items():
            setattr(tuning, option, value)
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return module


def addresses_of(target: Target, generators: Mapping[str, Generator]) -> dict[str, int]:
    """As `Module.generate(...).load()`, but it generates nothing that an earlier process has.

    Machine code is filed under its IR, so that it outlives changes to the source which leave that
    IR alone. An *alias* leads there from the generators' fingerprint.
    """
    alias = fingerprint((target, dict(generators), _settings(target), str(torch.__version__)))
    key = (disk.read(alias, "alias") or b"").decode() if alias else ""
    if key and (code := disk.read(key)):
        return _linked(target, tuple(generators), key, lambda: code)
    module = Module.generate(target, generators)
    addresses = module.load()
    if alias:
        disk.write(alias, module.key.encode(), "alias")
    return addresses


def _linked(
    target: Target, functions: tuple[str, ...], key: str, code: Callable[[], bytes]
) -> dict[str, int]:
    if reason := host.objection(target) or target.permit():
        raise RuntimeError(f"cannot run {target.name} code: {reason}")
    with _lock:
        if key not in _loaded:
            if reason := host.memory_objection():
                raise RuntimeError(f"cannot load {target.name} code: {reason}")
            library = llvm.JITLibraryBuilder().add_object_img(code())
            for name in functions:
                library.export_symbol(name)
            _loaded[key] = library.add_current_process().link(_linker(), key)
        return {name: _loaded[key][name] for name in functions}


def _settings(target: Target) -> str:
    """All that machine code depends on besides its IR."""
    return repr((llvmlite.__version__, _machine_settings(target), _TUNING, _SPEED_LEVEL))


def _machine_settings(target: Target) -> tuple[str, str]:
    native = target.architecture == HOST_ARCHITECTURE
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    return triple, ",".join(f"+{name}" for name in (*sorted(target.features), *target.tuning))


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _machine(target: Target) -> Any:
    _initialize()
    triple, features = _machine_settings(target)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu="generic", features=features, opt=_SPEED_LEVEL, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    """ORC, which reports a bad object or a missing symbol where MCJIT would crash."""
    _initialize()
    # JITLink maps an object in one piece. The older linker maps code and constants apart, and
    # aborts the process when they land over 2 GB from each other. Windows still needs that one.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
