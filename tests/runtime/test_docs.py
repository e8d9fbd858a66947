"""Every example in the README and the manual runs when pasted, and does what its page says."""

import re

import pytest
import torch
from doc_examples import EXAMPLES, PAGES, ROOT, example_with
from ranks import torchrun
from torch.utils.flop_counter import FlopCounterMode

import epifuse as ef

HOPPER = ef.Config(arch="sm_90")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Run in an empty folder, and restore the global settings that an example may change."""
    monkeypatch.chdir(tmp_path)
    precision = torch.get_float32_matmul_precision()
    with torch.enable_grad():
        yield
    if torch.get_float32_matmul_precision() != precision:
        torch.set_float32_matmul_precision(precision)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_an_example_runs_alone(example, device, tmp_path):
    if "transformers" in example.code:
        pytest.importorskip("transformers", minversion="5.0")
    for package in re.findall(r"^from (peft|trl) import", example.code, re.MULTILINE):
        pytest.importorskip(package)
    if example.needs_torchrun:
        torchrun(2, example.write(tmp_path, device))
    else:
        example.run(tmp_path, device)


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "reference" / "api.md").read_text("utf-8")
    assert set(re.findall(r"^::: epifuse\.(\w+)$", page, re.MULTILINE)) == set(ef.__all__)


def test_the_links_of_the_readme_lead_to_files():
    """MkDocs checks the links of the other pages, but the README is not part of its site."""
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / "README.md").read_text("utf-8"))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_source_paths_on_a_page_exist(page):
    """A path in backticks, or at the head of a diff, starts at the repository or at the package."""
    text = page.read_text("utf-8")
    paths = re.findall(r"`((?:\w+/)+(?:[\w-]+\.(?:py|cuh|md|json))?)`", text)
    paths += re.findall(r"^--- (\S+)$", text, re.MULTILINE)
    roots = ROOT, ROOT / "src" / "epifuse"
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_life_of_a_call_shows_what_its_script_prints(tmp_path, capsys):
    page = "internals/life-of-a-call.md"
    example_with(page, "print_nodes").run(tmp_path)
    printed = {line.strip() for line in capsys.readouterr().out.splitlines()}
    text = (ROOT / "docs" / page).read_text("utf-8")
    _call, *blocks = re.findall(r"^```(?:text|cuda)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    shown = [line.strip() for block in blocks for line in block.splitlines()]
    assert shown
    assert [line for line in shown if line not in printed] == []


def test_the_example_of_a_quantized_model_quantizes_every_projection(tmp_path, capsys):
    pytest.importorskip("transformers", minversion="5.0")
    model = example_with("guides/models.md", "int4").run(tmp_path)["model"]
    projections = [module for name, module in model.named_modules() if name.endswith("_proj")]
    assert [type(module.weight) for module in projections] == [ef.QTensor] * 14
    assert capsys.readouterr().out.count("_proj (2): its weights, in int4") == 7


def test_the_example_of_selective_checkpointing_does_not_repeat_its_matmul(tmp_path):
    names = example_with("reference/calls.md", "MATMUL_OPS").run(tmp_path)
    with FlopCounterMode(display=False) as counter:
        names["y"].sum().backward()
    assert counter.get_total_flops() == 2 * len(names["x"]) * names["weight"].numel()


def by_head(x):
    return x.unflatten(-1, (-1, 256))


@pytest.mark.parametrize(
    ("n", "view", "dim", "kernels"),
    [
        (4096, by_head, -1, (1, 1)),
        (512, torch.clone, -1, (1, 1)),
        (2048, torch.clone, -1, (2, 1)),
        (2056, torch.clone, -1, (2, 2)),
        (512, torch.clone, -2, (2, 3)),
    ],
)
def test_the_table_of_reductions(n, view, dim, kernels):
    a, b = (torch.empty(s, dtype=torch.bfloat16, device="meta") for s in ((999, 64), (64, n)))
    epilogues = lambda x: view(x).amax(dim), lambda x: view(x) - view(x).amax(dim, True)
    plans = (ef.explain(ef.matmul, a, b, epilogue, config=HOPPER) for epilogue in epilogues)
    assert tuple(len(plan.kernels) for plan in plans) == kernels
