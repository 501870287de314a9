"""Each private name of torch is in `compat`, and bitlathe works without it."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bitlathe as bl
from support.plans import thorough

SOURCE = Path(bl.__file__).parent
NAMES = list(
    dict.fromkeys(re.findall(r'"(torch[\w.]*:[\w.]+)"', (SOURCE / "compat/torch.py").read_text()))
)
NAMES.remove("torch.utils._python_dispatch:TorchDispatchMode")  # it has no other spelling
NAMES.remove("torch._C:_functorch")  # only the owner of a listed name
NAMES.remove("torch:OpOverload._op_dk")  # it is looked up on each operator
NAMES.remove("torch.nn:Conv2d._reversed_padding_repeated_twice")  # and this on each layer
TRACER_NAME = "torch._dispatch.python:enable_python_dispatcher"

# A name is gone while bitlathe looks for it, and back for torch's own code, as if it were renamed.
PROGRAM = """
import copy, pkgutil, sys, warnings
import torch, torch._dynamo
removed = []
for path in sys.argv[1:]:
    module, _, name = path.partition(":")
    *within, name = name.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(within)}")
    removed.append((owner, name, getattr(owner, name)))
    if isinstance(owner, type):  # a class inherits it from C++
        setattr(owner, name, None)
    else:
        delattr(owner, name)
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    import bitlathe as bl
    assert not [x for x in warned if "this version" in str(x.message)]
    bl.compile(torch.nn.Identity())
    for owner, name, value in removed:
        setattr(owner, name, value)

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    nn, x = torch.nn, torch.randn(2, 32, 6, 6)
    layers = nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(512, 64), nn.Softmax(-1)
    original = nn.Sequential(*layers).eval()
    model = bl.quantize(copy.deepcopy(original)).to(torch.float32)
    assert model[2].weight[1:].shape == (63, 512)
    for each in (model, model, bl.compile(copy.deepcopy(model))):
        torch.testing.assert_close(each(x), original(x), rtol=0.05, atol=0)
    for a in (torch.rand(3, 3), torch.rand(3, 3), torch.rand(3, 3).T):
        torch.testing.assert_close(bl.blas.gemm(a, a), a @ a)
        assert torch.equal(bl.ops.elementwise("lt", a, a.T), a < a.T)
print(*(x.message for x in warned if "this version" in str(x.message)), sep="\\n")
"""


def warnings_without(*names):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert len(lines) == len(set(lines))
    return done.stdout


def test_it_works_without_any_of_them():
    assert "compiled models run eagerly" in warnings_without(*NAMES, TRACER_NAME)


@thorough
def test_plans_work_without_the_shortcuts():
    shortcuts = [name for name in NAMES if "guards" in name or "pytree" in name]
    assert "no torch._C._dynamo.guards.TensorGuards" in warnings_without(*shortcuts)


@thorough
@pytest.mark.parametrize("name", NAMES)
def test_each_name_has_a_way_round(name):
    assert len(warnings_without(name).splitlines()) <= 1


def test_no_other_module_has_a_private_name_of_torch():
    found = []
    for path in set(SOURCE.rglob("*.py")) - set(SOURCE.glob("compat/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{each.name}" for each in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            private = r"torch(?!\.ops|\._C(\.__file__)?$)(\.\w+)*\._[a-zA-Z]"
            found += [f"{path.name}: {name}" for name in names if re.match(private, name)]
    assert not found
