"""Each page's examples run in order in an empty folder, as they are written, on a tiny model and invented rows."""

import csv
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import made_up_benchmarks
import pytest
import targets
import torch
import transformers
from places import ROOT
from typer.main import get_command
from world import rows, write

import bench
from bench import testing as tiny
from bench.cli.main import app
from bench.models.codec import Codec
from bench.models.forward import examine
from bench.runner import cells, settings
from bench.serving.pads.fixed_point import rounded_inputs

ONLY_PARSED = {
    "a placeholder": r"\b(DEFENSE|MODEL|DIR)\b",
    "the network": r"wandb:|^sync|--publish|--judge",
    "GPUs or a cluster": r"--shards|--executor|--profile paper|solid-table1",
    "a dataset that its own tests invent": r"--domain|privacy|mia|humaneval",
    "eight layers or more": r"--config depth|layers=0-(7|15)",
    "a GPU": r"^check --device",
    "every defense, of which its own tests take a few": r"^recommend",
    "a second process, which its own tests start": r"^serve",
    "the committed baseline": r"^regress(?!.*--baseline)",
}


def blocks(page, language):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(encoding="utf-8"))
    return [text for kind, text in found if kind == language]


def commands(page):
    """What follows `bench`, after any variables or launcher."""
    lines = (line.partition(" #")[0] for text in blocks(page, "") for line in text.replace("\\\n", " ").splitlines())
    return [found[1].strip(" &") for line in lines if (found := re.search(r"(?:^| )bench (.*)", line))]


PAGES = [
    page.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "docs/**/*.md", "benchmarks/README.md")
    for page in sorted(ROOT.glob(pattern))
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return made_up_benchmarks.fill(tmp_path_factory.mktemp("data"), 4)


@pytest.fixture
def stand_ins(world, data, command, tmp_path, monkeypatch):
    """Any hub model is the tiny one, any budget a tiny one, and a long matrix keeps its last two defenses."""
    small, crossed = settings.read_profile("nightly")["defaults"], cells.plugins_of

    class Small(settings.Settings):
        def __init__(self, **given):
            usual = {"model": world.model, "queries": world.queries, "eval_data": world.eval_data}
            usual |= {"base": world.model} if given.get("base") else {}
            files = {key: str(file) for key, file in usual.items() if not Path(given.get(key) or "absent").exists()}
            sizes = {"limit": 16, "flops": 4e8, "fidelity_tokens": 256, "prose": "nightly-text", "autocast": False}
            defaults = settings.merge(given, {"defaults": small})["defaults"]
            super().__init__(**{**given, **files, **sizes, "defaults": defaults})

    def fewer(*arguments):
        defenses, attacks = crossed(*arguments)
        return defenses[-2:], attacks

    def tiny_budgets(*arguments, real=settings.parse_budgets, **caps):
        return [bench.Budget(flops=5e8 + place) for place, _ in enumerate(real(*arguments, **caps))]

    monkeypatch.setattr(settings, "parse_budgets", tiny_budgets)
    monkeypatch.setattr(settings, "Settings", Small)
    monkeypatch.setattr(cells, "plugins_of", fewer)
    monkeypatch.setenv("BENCH_DATA_DIR", str(data))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for name in ("my-model", "my-adapter"):
        shutil.copytree(world.model, tmp_path / name)
    for name, first in {"mine": 100, "questions": 100, "train": 100, "held-out": 600}.items():
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            (table := csv.DictWriter(file, ["prompt", "answer"])).writeheader()
            table.writerows(rows(range(first, first + 300)))
    plugins = (blocks(f"docs/writing-{kind}.md", "python")[0] for kind in ("a-defense", "an-attack"))
    (tmp_path / "mine.py").write_text("".join(plugins))
    (tmp_path / "study.yaml").write_text(blocks("docs/running.md", "yaml")[0])
    (tmp_path / "mine.yaml").write_text("defenses: [darknetz]\nattacks: [sem]\n")
    (tmp_path / "colours.yaml").write_text(blocks("docs/data-and-tasks.md", "yaml")[1])
    write(tmp_path / "colours.jsonl", [{"question": "Of grass?", "options": ["green", "red"], "gold": 0}])


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) or blocks(page, "python")])
@pytest.mark.usefixtures("stand_ins")
def test_the_examples(page, command, tmp_path, monkeypatch):
    if commands(page) and not any(line.startswith("run") for line in commands(page)):
        command("run", "--defense", "darknetz", "--attack", "untrained")
    for line in commands(page):
        name, *words = shlex.split(line)
        if any(re.search(pattern, line) for pattern in ONLY_PARSED.values()):
            get_command(app).commands[name].make_context(name, words)
            continue
        status, _, err = command(name, *words)
        assert status == 0, f"bench {line}\n{err}"
        if name == "new":
            install(tmp_path / words[1], monkeypatch)
    shutil.rmtree("shipment", ignore_errors=True)
    for number, text in enumerate(blocks(page, "python")):
        (tmp_path / f"example{number}.py").write_text(text)
        runpy.run_path(f"example{number}.py")


def test_the_example_plugins_run(world, tmp_path):
    plugins = [tmp_path / "examples.py"]
    plugins[0].write_text("".join(text for text in blocks("docs/examples.md", "python") if "    name = " in text))
    questions = write(tmp_path / "questions.jsonl", rows(range(8)))

    def run(defense, attack, **settings):
        (record,) = world.run(defense, attack, tmp_path / "out", plugins=plugins, **settings)
        assert record.status == "ok", record.reason
        return record

    for defense in ("secret-down", "every-key", "padded-bottom"):
        assert run(defense, "untrained").price["utility"] == pytest.approx(1), defense
    untrained = run("one-matrix", "untrained").metrics["kl"]
    for attack in ("first-part", "text-then-logits"):
        assert run("one-matrix", attack).metrics["kl"] < untrained, attack
    assert run("soter", "unscale", base=world.model).metrics["kl"] == pytest.approx(0, abs=1e-5)
    played = run("noisy-top", f"guess-preference:questions={questions}")
    assert played.defense.changes_output
    assert len(played.evidence["right"]) == 8


def example(name, folder):
    """What the one example that defines this name defines it as."""
    (text,) = (text for text in blocks("docs/examples.md", "python") if re.search(rf"(def|class) {name}\(", text))
    (folder / "example.py").write_text(text)
    return runpy.run_path(str(folder / "example.py"))[name]


def test_the_example_of_sizing_proposes_the_most_layers_that_fit(tmp_path):
    padded_bottom, network = example("PaddedBottom", tmp_path), examine(tiny.network())
    victim = bench.Victim(network, Codec(tiny.tokenizer()))
    sizes = bench.Sizes([1, 1, 1], victim, lambda deployment: len(deployment.secured) + len(deployment.padded))
    assert [padded_bottom.choices(sizes, megabytes) for megabytes in (13, 14)] == [[{"depth": 1}], [{"depth": 2}]]


def test_the_example_of_a_reused_pad_cancels_it(tmp_path):
    net, batch = tiny.network(layers=1), bench.Batch(tiny.queries(2))
    target = targets.target("loro:pad_rank=1", net)
    states = torch.randn(batch.tokens, 32, generator=torch.Generator().manual_seed(0))
    found = example("differences", tmp_path)(target, batch, states, "model.layers.0.self_attn.q_proj.weight")
    plain, _ = rounded_inputs(net.model.layers[0].input_layernorm(states))
    assert (found - plain.diff(dim=0)).abs().max() < 1e-5 * plain.abs().max()


@pytest.mark.parametrize("defense", ["soter:share=0", "magnitude", "slip:rank=2"])
def test_the_example_of_unknowns_improves_on_its_guess(defense, tmp_path):
    net, learn = tiny.network(layers=1), example("LearnTheRest", tmp_path)
    guessed = targets.kl_from(net, learn(lr=0).run(targets.target(defense, net, count=2)))
    learnt = targets.kl_from(net, learn().run(targets.target(defense, net, count=96)))
    assert learnt < guessed / 2


@pytest.fixture
def net(world):
    return transformers.AutoModelForCausalLM.from_pretrained(world.model).requires_grad_(False)


def test_the_example_of_sampled_text_learns_from_it(net, tmp_path):
    target = targets.target("darknetz:output=text", net)
    learnt = example("FromSamples", tmp_path)().run(target)
    assert targets.kl_from(net, learnt) < 0.8 * targets.kl_from(net, target.replica())


def test_the_example_of_corrected_logits_learns_the_true_ones(net, tmp_path):
    sharpen = example("Sharpen", tmp_path)()
    target = targets.target(example("Flat", tmp_path)(), net, count=32)
    corrected = targets.kl_from(net, sharpen.run(target))
    target.transform = {}
    assert corrected < targets.kl_from(net, sharpen.run(target)) / 2


def install(package, monkeypatch):
    """What `pip install -e` does, for this test alone."""
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    (about := package / f"{project['name'].replace('-', '_')}-0.dist-info").mkdir()
    (about / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    groups = project["entry-points"].items()
    lines = (f"[{group}]\n{name} = {target}\n" for group, points in groups for name, target in points.items())
    (about / "entry_points.txt").write_text("".join(lines))
    monkeypatch.syspath_prepend(package)
