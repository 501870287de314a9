"""Running targets that this processor lacks. `install` changes the process for good.

Where qemu knows the instructions, the real machine code runs there (*emulated*). Elsewhere the
target's own tiles, packing and tails run with its intrinsics' portable definitions (*simulated*).
"""

import json
import sys
from dataclasses import asdict, replace

from bitlathe.bench.check import check
from bitlathe.jit import compiler, host
from bitlathe.jit.compiler import Module
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.targets.matrix_unit import MatrixUnit
from bitlathe.jit.targets.portable import PRIMITIVES
from support import emulation


def install(names):
    """Make the dispatcher accept these targets, inside `bl.limit_isa(name)`."""
    native, objection, generate = host.best_target(), host.objection, Module.generate
    emulated = set(names) & emulation.PROCESSORS.keys()

    def simulated(target):
        unit = target.matrix_unit and MatrixUnit
        stand_in = replace(target, primitives=PRIMITIVES, matrix_unit=unit, tuning=())
        return replace(stand_in, architecture=native.architecture, features=native.features)

    def generate_foreign(target, generators):
        is_simulated = target.name in names and target.name not in emulated
        return generate(simulated(target) if is_simulated else target, generators)

    for name in names:
        object.__setattr__(TARGETS[name], "permit", lambda: None)
        object.__setattr__(TARGETS[name], "opt_in", True)  # tests that name no target stay native
    host.objection = lambda target: None if target.name in names else objection(target)
    host.best_target = lambda: native
    Module.generate = generate_foreign
    compiler.fingerprint = lambda generators: None  # every kernel must come by here
    if emulated:
        emulation.install(emulated)


if __name__ == "__main__":  # the short suite on a target, as lines of JSON
    name, count = sys.argv[1:]
    install([name])
    for outcome in check(name, int(count)):
        print(json.dumps(asdict(outcome)), flush=True)
