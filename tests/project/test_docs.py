"""The docs are whole, and what is generated is current."""

import re
import runpy
from base64 import b64decode

from places import ROOT

import bench
from bench.metrics.warnings import MEANINGS
from bench.runner.settings import Settings


def comparable(text):
    """Where a picture's marks lie depends on the machine's fonts. What they say doesn't."""

    def said(picture):
        return str(re.findall(r'aria-label="([^"]*)"', picture))

    text = re.sub(r"base64,([\w+/=]+)", lambda found: said(b64decode(found[1]).decode()), text)
    return said(text) if text.startswith("<svg") else text


def test_the_references_and_the_published_pages_are_what_make_generated_writes():
    pages = runpy.run_path(ROOT / "docs" / "generate.py")["pages"]()
    assert {"leaderboards/index.html", "docs/commands.md", "README.md"} <= pages.keys()
    stale = [name for name, text in pages.items() if comparable((ROOT / name).read_text("utf-8")) != comparable(text)]
    assert not stale, "Run `make generated`."


def test_the_published_records_verify_and_are_small(command):
    assert command("verify", ROOT / "leaderboards")[0] == 0
    assert sum(file.stat().st_size for file in (ROOT / "leaderboards").rglob("*")) < 10e6


def test_every_plugin_is_in_the_docs():
    registry = bench.Registry()
    for page, shelf in {"defenses.md": registry.defenses, "attacks.md": registry.attacks}.items():
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        assert not [name for name in shelf.names if f"`{name}`" not in text]


def test_the_plugins_in_the_docs_run(world, tmp_path):
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text(page.split("```python\n")[1].split("```")[0])
    (trained,) = world.run("middle", "match-logits:lr=3e-3", tmp_path / "out", plugins=[tmp_path / "mine.py"])
    assert trained.defense.secured_layers == [1]
    assert trained.curve[-1].loss < trained.curve[0].loss / 2


def test_the_docs_name_every_setting_and_warning_and_their_links_lead_somewhere():
    pages = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
    assert not [name for name in Settings.model_fields if f"`{name}`" not in pages[ROOT / "docs" / "configs.md"]]
    assert not [code for code in MEANINGS if f"`{code}`" not in pages[ROOT / "docs" / "scores.md"]]
    for page, text in pages.items():
        assert not [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()]
