"""The manual's examples run, and what it derives from the code is up to date."""

import ast
import inspect
import re

import jax
import pytest
import voltur
from support import ROOT, blocks
from voltur._cli import bench
from voltur._runtime import loader

from tools import figures

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run_on_the_kernels(host, monkeypatch, page):
    monkeypatch.setenv("VOLTUR_IMPLEMENTATION", host.name)
    asked, register, names = [], loader.register, {"__name__": __name__}
    monkeypatch.setattr(loader, "register", lambda x: asked.append(x.name) or register(x))
    for block in blocks(page, "python"):
        asked.clear()
        exec(block, names)
        jax.block_until_ready([x for x in names.values() if isinstance(x, jax.Array)])
        assert set(asked) == {host.name}, block


def test_signatures_are_the_functions_own():
    text = "".join(x for page in PAGES for x in blocks(page, "python signature"))
    found = re.findall(r"voltur\.(\w+)(\(.*?\))$", text, re.M | re.S)
    assert len(found) == 20
    for name, parameters in found:
        actual = inspect.signature(getattr(voltur, name))
        bare = [p.replace(annotation=p.empty) for p in actual.parameters.values()]
        bare = [p for p in bare if p.name != "implementation" or "implementation" in parameters]
        assert ast.dump(ast.parse(f"def f{parameters}: ...")) == ast.dump(
            ast.parse(f"def f{inspect.Signature(bare)}: ...")
        ), name


def test_the_tables_are_the_benchmarks():
    page = (figures.DOCS / "performance.md").read_text()
    report = figures.measured()
    results = report["results"]
    assert figures.with_tables(page, report) == page
    assert [name for name in results if f"| {name} " not in page] == []
    assert set(results) == set(bench.select([]))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for file, _, anchor in (x.partition("#") for x in re.findall(r"\]\((?!http)(.*?)\)", text)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for path in re.findall(
        r"`((?:ffi|tests|tools|scripts|python|_ops|_runtime|_testing|_bench|_cli|_clients|_rewrite)/[\w./]*)`",
        text,
    ):
        assert (ROOT / path).exists() or (ROOT / "python/voltur" / path).exists(), path
