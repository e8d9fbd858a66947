"""PyTorch's private names stay in `torch_compat`, and a missing one breaks only its own feature."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from epifuse.torch_compat import lookup

PACKAGE = Path(lookup.__file__).parents[1]

# What a private attribute may belong to, whatever the variable is called.
TORCH_ATTRIBUTES = {
    *dir(torch.Tensor),
    *dir(torch.nn.Module()),
    *dir(torch.ops.aten.mm.default),
    *dir(torch.ops.aten.mm),
}
# A build without CUDA lacks these names.
CUDA_ONLY = {
    "torch._C:_cuda_getCurrentRawStream",
    "torch._C:_cuda_getDevice",
    "torch._C:_cusparselt.mm_search",
}


def is_private(name):
    return name == "experimental" or (name.startswith("_") and not name.endswith("__"))


def private_uses(source):
    """The private names of PyTorch in `source`. Extending a hook through `super()` is allowed."""
    nodes = list(ast.walk(ast.parse(source)))
    torch_names, paths = {"aten"}, []
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if (prefix + alias.name).split(".")[0] == "torch":
                    torch_names.add(alias.asname or alias.name.split(".")[0])
                    paths.append(prefix + alias.name)
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    exempt = {ast.unparse(node) for node in attributes if isinstance(node.ctx, ast.Store)}
    exempt = {path for path in exempt if path.startswith("self.")}  # a class's own fields
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            exempt |= {f"super().{node.name}", f"self.{node.name}"}
        elif isinstance(node, ast.Constant) and str(node.value).startswith("torch."):
            paths.append(node.value.split()[0])
    for node in attributes:
        path = ast.unparse(node)
        is_torch = path.split(".")[0] in torch_names or node.attr in TORCH_ATTRIBUTES
        if is_torch and is_private(node.attr) and path not in exempt:
            paths.append(path)
    return [path for path in paths if any(map(is_private, path.split(".")))]


def test_private_names_stay_in_torch_compat():
    uses = [
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "torch_compat"
        for name in private_uses(path.read_text("utf-8"))
    ]
    assert not uses


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "import torch\ntorch._C.DisableTorchFunction()",
        "import torch.distributed as dist\ndist._functional_collectives",
        "from torch.overrides import _push_mode",
        "from torch.fx.experimental import proxy_tensor",
        "aten._to_copy",
        "sys.modules.get('torch._inductor.config')",
        "tensor._version",
        "op._schema",
        "self._forward_hooks",
    ],
)
def test_the_scan_finds_each_kind_of_use(source):
    assert private_uses(source)


def test_this_pytorch_has_every_name():
    import epifuse.compile.dynamo  # noqa: F401 (it declares Dynamo's names)

    missing = {
        path
        for path, feature in list(lookup.FEATURES.items())
        if isinstance(lookup.find(path, feature), lookup.Missing)
    }
    assert missing <= (set() if torch.version.cuda else CUDA_ONLY)


# PyTorch itself needs its private names, so the script hides them from epifuse's lookup alone.
SCRIPT = """
import json, pkgutil, sys, warnings
import torch

hidden, resolve_name = set(sys.argv[1:]), pkgutil.resolve_name

def resolve_unless_hidden(path):
    if path in hidden:
        raise AttributeError("renamed")
    return resolve_name(path)

pkgutil.resolve_name = resolve_unless_hidden
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import epifuse as ef
report = {"warnings": str([str(w.message) for w in caught]), "modules": list(sys.modules)}

a, b = torch.randn(16, 128), torch.randn(128, 16)

def eager():
    torch.testing.assert_close(ef.matmul(a, b, torch.relu), (a @ b).relu(), atol=1e-3, rtol=1e-3)

def gradients():
    ef.matmul(a.clone().requires_grad_(), b, torch.relu).sum().backward()

def qtensor():
    ef.quantize(a, "int8").clone()

def compiled():
    torch.compile(lambda a: ef.matmul(a, b, torch.relu), backend="eager", fullgraph=True)(a)

for feature in (eager, gradients, qtensor, compiled):
    try:
        report[feature.__name__] = feature()
    except RuntimeError as error:
        report[feature.__name__] = str(error)
print(json.dumps(report))
"""


def run_without(paths):
    """What each feature in `SCRIPT` raises when `paths` are missing, or None where it works."""
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE.parent)}
    command = [sys.executable, "-c", SCRIPT, *paths]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_import_needs_no_private_name():
    report = run_without(lookup.FEATURES)
    assert f"PyTorch {torch.__version__} does not have that private name" in report["eager"]
    assert not {"torch._dynamo", "torch._inductor", "sympy"} & set(report["modules"])


def test_a_missing_name_breaks_only_its_feature():
    eager_features = ("every call", "tracing an epilogue")
    paths = [path for path, feature in lookup.FEATURES.items() if feature not in eager_features]
    with_fallbacks = ["torch._C:_is_tracing", "torch._C:_is_any_autocast_enabled"]
    report = run_without([*paths, *with_fallbacks, "torch._higher_order_ops.base_hop:BaseHOP"])
    assert report["eager"] is None
    assert "` for gradients, but PyTorch" in report["gradients"]
    assert "` for QTensor and KBlocked, but PyTorch" in report["qtensor"]
    assert "`torch._higher_order_ops.base_hop.BaseHOP` for torch.compile" in report["compiled"]
    assert "selective checkpointing" in report["warnings"]
