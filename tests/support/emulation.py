"""Running emitted objects under qemu-user, in place of the native launch.

A program is linked with a few instructions that map a file and call its steps on one thread. The
file holds the argument blocks and a copy of every tensor that they point into, directly or
through a table of addresses.
"""

import ctypes
import shutil
import struct
import subprocess
import tempfile
import weakref
from functools import cache
from pathlib import Path

import torch

from bitlathe.jit import launch, openmp
from bitlathe.jit.compiler import Module

PROCESSORS = {
    "sse42": "Nehalem",
    "neon": "cortex-a53",
    "neon_dot": "neoverse-n1",
    "neon_i8mm": "max",
    "neon_bf16": "max",
}

_BASE, _SPAN = 0x10000000, 0x40000000  # where the guest maps the file
_BLOCKS = 1 << 16  # a claim counter for each step comes first
_FAKE = 0x7A5E << 48  # function "addresses" from here up index `_functions`

# For each architecture: map standard input; fill in a function's address; call one step; exit.
_RUNNER = {
    "x86_64": (
        f"mov $9,%eax; mov ${_BASE},%edi; mov ${_SPAN},%esi; mov $3,%edx; mov $0x11,%r10d;"
        "xor %r8d,%r8d; xor %r9d,%r9d; syscall",
        "movq ${function},{slot}",
        "mov ${block},%edi; xor %esi,%esi; mov $1,%edx; mov ${counter},%ecx; call {function}",
        "mov $60,%eax; xor %edi,%edi; syscall",
    ),
    "aarch64": (
        f"mov x8,222; ldr x0,={_BASE}; ldr x1,={_SPAN}; mov x2,3; mov x3,0x11;"
        "mov x4,0; mov x5,0; svc 0",
        "ldr x0,={function}; ldr x1,={slot}; str x0,[x1]",
        "ldr x0,={block}; mov x1,0; mov x2,1; ldr x3,={counter}; bl {function}",
        "mov x8,93; mov x0,0; svc 0",
    ),
}

_functions = []  # (module, name)
_storages = weakref.WeakValueDictionary()  # whatever `data_ptr` was asked about
_tables = weakref.WeakValueDictionary()  # those of int64, which may hold addresses in turn


def missing_tools(architecture):
    tools = [f"qemu-{architecture}", f"{architecture}-linux-gnu-ld"]
    return [tool for tool in tools if shutil.which(tool) is None]


def install(names):
    load, data_ptr = Module.load, torch.Tensor.data_ptr
    native_launch = launch._entry_point(openmp.runtime())

    def load_foreign(module):
        if module.target.name not in names:
            return load(module)
        _functions.extend((module, name) for name in module.functions)
        first = _FAKE + len(_functions) - len(module.functions)
        return {name: first + index for index, name in enumerate(module.functions)}

    def launch_foreign(program, arguments, threads):
        steps = tuple(launch.STEP.iter_unpack(program[launch.HEAD.size :]))
        if steps and steps[0][0] >= _FAKE:
            _run(steps, arguments)
        else:
            native_launch(program, arguments, threads)

    def noted_data_ptr(tensor):
        address = data_ptr(tensor)
        if address:
            storage = tensor.untyped_storage()
            _storages[id(storage)] = storage
            if tensor.dtype == torch.int64:
                _tables[id(storage)] = storage
        return address

    Module.load = load_foreign
    launch._entry_point = lambda runtime: launch_foreign
    torch.Tensor.data_ptr = noted_data_ptr


@cache
def _folder():
    return tempfile.TemporaryDirectory()


@cache
def _object_file(module):
    """Its symbols get a prefix, since modules name their functions alike."""
    prefix = f"m{_object_file.cache_info().currsize}_"
    path = Path(_folder().name, f"{prefix}.o")
    path.write_bytes(module.machine_code())
    objcopy = f"{module.target.architecture}-linux-gnu-objcopy"
    subprocess.run([objcopy, f"--prefix-symbols={prefix}", path], check=True)
    return path


@cache
def _command(steps, callees):
    """Links no C library, so a kernel that calls one fails here."""
    functions = [_functions[address - _FAKE] for address, _ in steps]
    target = functions[0][0].target
    start, fill, call, end = _RUNNER[target.architecture]
    calls = [
        call.format(
            block=_BASE + _BLOCKS + offset,
            counter=_BASE + 8 * index,
            function=_object_file(module).stem + name,
        )
        for index, ((module, name), (_, offset)) in enumerate(zip(functions, steps, strict=True))
    ]
    for index, address in callees:  # functions that a step finds in its arguments
        module, name = _functions[address - _FAKE]
        functions.append((module, name))
        slot = _BASE + _BLOCKS + 8 * index
        calls.insert(0, fill.format(slot=slot, function=_object_file(module).stem + name))
    source = "\n".join([".globl _start", "_start:", start, *calls, end, ""])
    program = Path(_folder().name, f"program{_command.cache_info().currsize}")
    tools, objects = f"{target.architecture}-linux-gnu", {_object_file(m) for m, _ in functions}
    subprocess.run([f"{tools}-as", "-o", f"{program}.o"], input=source, text=True, check=True)
    subprocess.run([f"{tools}-ld", "-o", program, f"{program}.o", *objects], check=True)
    return [f"qemu-{target.architecture}", "-cpu", PROCESSORS[target.name], program]


def _run(steps, arguments):
    slots = list(struct.unpack(f"{len(arguments) // 8}q", arguments))
    callees = tuple(pair for pair in enumerate(slots) if 0 <= pair[1] - _FAKE < len(_functions))
    spans = sorted({(s.data_ptr(), s.nbytes()) for s in _storages.values()}, key=lambda s: -s[1])
    image, places = bytearray(_BLOCKS + len(arguments)), {}
    tables = {(s.data_ptr(), s.nbytes()) for s in _tables.values()}

    def moved(word):
        span = next((span for span in spans if 0 <= word - span[0] < span[1]), None)
        if span is None:
            return word
        if span not in places:
            image.extend(bytes(64 + (span[0] - len(image)) % 64))
            place = places[span] = len(image)
            image.extend(ctypes.string_at(*span))
            if span in tables:
                words = f"{span[1] // 8}q"
                inner = [*map(moved, struct.unpack_from(words, image, place))]
                struct.pack_into(words, image, place, *inner)
        return _BASE + places[span] + word - span[0]

    slots = [*map(moved, slots)]
    struct.pack_into(f"{len(slots)}q", image, _BLOCKS, *slots)

    with tempfile.TemporaryFile() as file:
        file.write(image)
        file.flush()
        subprocess.run(_command(steps, callees), stdin=file, check=True)
        file.seek(0)
        after = file.read()
    for (address, size), place in places.items():
        if after[place : place + size] != image[place : place + size]:
            ctypes.memmove(address, after[place : place + size], size)
