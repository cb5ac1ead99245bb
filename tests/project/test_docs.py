"""The manual covers every public name, its links lead somewhere, and its generated parts are current."""

import importlib
import re

import pytest
from places import ROOT
from typer.main import get_command

import bench
from bench.cli.main import app
from bench.metrics.warnings import MEANINGS
from bench.runner.settings import Settings

PAGES = {
    page: page.read_text(encoding="utf-8")
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md", "benchmarks/README.md", "examples/*/README.md")
    for page in sorted(ROOT.glob(pattern))
}


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"tools.docs.{name}")


def test_the_references_and_the_tables_of_results_are_what_make_generated_writes(generator):
    pages = generator("pages").pages()
    assert {"docs/results.md", "docs/reference/api.md", "README.md"} <= pages.keys()
    assert not [name for name, text in pages.items() if PAGES[ROOT / name] != text], "Run `make generated`."


def test_every_public_name_has_a_signature():
    reference = PAGES[ROOT / "docs" / "reference" / "api.md"]
    documented = re.findall(r"### `bench\.(\w+)`\n\n```text\n(?:class )?\1\b", reference)
    assert sorted([*documented, "testing"]) == sorted(bench.__all__)
    assert "### `bench.testing.save`" in reference


def test_every_name_that_a_plugin_needs_has_an_example(generator):
    needed = generator("reference").plugin_names()
    assert {"Transform", "Replacement", "find_mlp"} <= set(needed)
    missing = sorted(set(needed) - generator("reference").example_links().keys())
    assert not missing, "Use each of these in docs/examples.md."


def test_the_published_records_verify_and_are_small(command):
    assert command("verify", ROOT / "leaderboards")[0] == 0
    assert sum(file.stat().st_size for file in (ROOT / "leaderboards").rglob("*")) < 10e6


def test_every_plugin_is_in_the_docs():
    registry = bench.Registry()
    for page, plugins_of_kind in {"defenses.md": registry.defenses, "attacks.md": registry.attacks}.items():
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        assert not [name for name in plugins_of_kind.names if f"`{name}`" not in text]


def test_the_plugins_in_the_docs_run(world, tmp_path):
    guides = [PAGES[ROOT / "docs" / f"writing-{kind}.md"] for kind in ("a-defense", "an-attack")]
    (tmp_path / "mine.py").write_text("".join(guide.split("```python\n")[1].split("```")[0] for guide in guides))
    (trained,) = world.run("middle", "match-logits:lr=3e-3", tmp_path / "out", plugins=[tmp_path / "mine.py"])
    assert trained.defense.secured_layers == [1]
    assert trained.curve[-1].loss < trained.curve[0].loss / 2


def test_the_docs_name_every_setting_and_warning():
    assert not [name for name in Settings.model_fields if f"`{name}`" not in PAGES[ROOT / "docs" / "running.md"]]
    assert not [code for code in MEANINGS if f"`{code}`" not in PAGES[ROOT / "docs" / "method.md"]]


def test_the_reference_describes_every_flag_of_every_command():
    _, shared, *sections = PAGES[ROOT / "docs" / "reference" / "commands.md"].split("\n## ")
    texts = {section.partition("\n")[0].strip("`").removeprefix("bench "): section for section in sections}
    for name, command in get_command(app).commands.items():
        twin = re.search(r"flags of `bench (\w+)`", texts[name])
        text = texts[twin[1] if twin else name]
        for param in (param for param in command.params if param.param_type_name == "option"):
            flag = re.escape(f"`{param.opts[0]}`")
            assert re.search(flag, text), (name, flag)
            (line,) = re.findall(rf"(?m)^- {flag}.*", text) or re.findall(rf"(?m)^- {flag}.*", shared)
            assert (param.help or "") in line, (name, flag)


def anchors(text):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```$", "", text))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", PAGES[page]):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target.read_text(encoding="utf-8")), f"{path}#{anchor}"


def test_the_files_and_python_names_that_the_docs_give_exist():
    text = "\n".join(text for page, text in PAGES.items() if page.name != "CHANGELOG.md")
    paths = re.findall(r"[` ]((?:bench|attacks|defenses|configs|docs|tests|benchmarks|\.github)/[\w./-]*[\w/])", text)
    assert len(paths) > 20
    assert not [path for path in paths if not (ROOT / path).exists()]
    entry_points_and_modules = {"defenses", "attacks", "testing"}
    names = set(re.findall(r"(?<![\w-])bench\.(\w+)", text)) - entry_points_and_modules
    assert len(names) > 20
    assert not names - set(bench.__all__)


def test_the_pages_that_source_and_configs_name_exist():
    folders = ("bench", "attacks", "defenses", "configs", "benchmarks", "examples", "tools", ".github")
    kinds = (".py", ".yaml", ".yml", ".json", ".txt", ".md", ".jinja", ".html", ".toml")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in kinds]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert not [page for page in named if not (ROOT / page).exists()]


def test_the_readme_links_to_every_page():
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert not [page for page in pages if f"]({page})" not in PAGES[ROOT / "README.md"]]
