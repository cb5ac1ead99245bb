"""Every format holds the same figures, and a plugin's text stays text in each."""

import csv
import io
import json
from xml.etree import ElementTree

import pytest
from made_up_records import THREAT, record
from markdown_it import MarkdownIt
from odd_results import ODD, SUMMARY, stored_in

import bench
from bench.report import formats


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return stored_in(tmp_path_factory.mktemp("results"))


@pytest.fixture
def render(results, command):
    def run(*flags):
        status, out, _ = command("leaderboard", "--from", results, *(f"--threat={one}" for one in THREAT), *flags)
        assert status == 0
        return out

    return run


def test_the_terminal_answers_first(render):
    out = render()
    assert out.index("thin (90% by sem-tuned)") < out.index("tokens: strong (20% by") < out.rindex("Verdicts")
    assert ODD in out
    assert "\x1b" not in out


@pytest.mark.parametrize("format", ["md", "latex", "static"])
def test_a_curve_shows_each_copy_that_the_attack_offered_and_no_brief_one(format):
    def point(label, brief, recovered):
        spent = {"query_tokens": 123_456, "flops": 5e12, "n": 800, "interval": (recovered - 0.05, recovered + 0.05)}
        return {"label": label, "brief": brief, "metrics": {"recovered": recovered}, **spent}

    points = [point("glimpse", True, 0.11), point("small mix", False, 0.22), point("large mix", False, 0.33)]
    text = bench.render_leaderboard(bench.leaderboard([record("a", "distill", 0.4, milestones=points)]), format)
    text = text.replace(r"\%", "%").replace("{", "").replace("}", "")
    shown = ["small mix", "123,456", "22.0% [17, 27]", "large mix", "33.0% [28, 38]"]
    assert sorted(shown, key=text.index) == shown
    assert "glimpse" not in text


def test_rounding_shows_no_negative_zero_and_no_budget_below_what_was_spent():
    assert formats.with_interval(-0.0001, (-0.17, -0.004)) == "0.0% [-17, 0]"
    assert formats.with_interval(0.999, (0.9982, 0.9997)) == "99.9% [99, 100]"
    assert formats.budget(bench.Budget(flops=2.0177e13)) == "2.02e+13 FLOPs"


def test_json_and_csv_hold_the_raw_figures_and_no_formula(render):
    rows = json.loads(render("--json"))["boards"][0]["rows"]
    table = list(csv.DictReader(io.StringIO(render("--format", "csv"))))
    assert [line["defense"] for line in table] == [line["defense"] for line in rows]
    assert [float(line["recovered"]) for line in table] == pytest.approx([0.02, 0.2, 0.6, 0.9, 1, 0.1])
    assert (rows[2]["summary"], table[2]["summary"][:7]) == (SUMMARY, "'=cmd()")


def test_markdown_parses_to_tables_that_hold_the_text(render):
    tokens = MarkdownIt("commonmark").enable("table").parse(render("--format", "md"))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts[texts.index(ODD) + 1] == "broken, 60% by sem"
    place = texts.index(ODD, texts.index("Verdicts"))
    assert texts[place - 1 : place + 3] == ["broken", ODD, "3", "sem"]
    assert texts[place + 3].startswith("60.0% [")


def test_latex_escapes_every_special_sign(render):
    text = render("--format", "latex")
    assert r"\textless{}script\textgreater{}" in text
    assert r"=cmd()\textbar{}\%\_\&" in text
    for table in text.split(r"\begin{tabular}{")[1:]:
        lines = [line for line in table.splitlines() if line.endswith(r"\\")]
        assert {line.replace(r"\&", "").count("&") + 1 for line in lines} == {table.index("}")}


def test_the_picture_holds_each_figure_and_the_text_stays_text(render):
    picture = ElementTree.fromstring(render("--format", "svg"))
    texts = [node.text for node in picture.iterfind(".//{*}text")]
    assert {"2%", "20%", "60%", "90%", "failed", "n/a", "broken: thin", "sem-tuned"} <= set(texts)
    assert any(text.startswith(f"broken: {ODD[:12]}") for text in texts)
    assert picture.find(".//{*}script") is None


def test_the_static_page_has_every_chart_and_no_script(render):
    page = render("--format", "static")
    assert (page.count('<img class="chart"'), page.count("<script")) == (3, 0)


def test_files_take_their_format_from_their_ending(render, command, results, tmp_path):
    assert render("--output", "a/board.MD", "--output", "board.csv") == ""
    assert (tmp_path / "a" / "board.MD").read_text() == render("--format", "markdown")
    for flags, message in [(["--output", "board.pdf"], "no format or file ending"), (["--out", "a.html"], "--output")]:
        status, _, err = command("leaderboard", "--from", results, *flags)
        assert (status, message in err) == (2, True)
    assert command("leaderboard")[0] == 2
