"""Every format holds the same figures, and a plugin's text stays text in each."""

import base64
import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from made_up_records import THREAT, record
from markdown_it import MarkdownIt
from odd_results import ODD, SUMMARY, stored_in

import bench
from bench.common.files import leaderboards_folder
from bench.ranking.board import Column, Standing
from bench.ranking.choose import Candidate
from bench.report import formats, recommendation
from bench.report.leaderboard import links, wording
from bench.report.leaderboard.victims import labels
from bench.workflows.recommend.recommend import Recommendation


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
    assert out.index("What a copy costs") < out.index("cheapest break") < out.index("Broken: ")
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


def test_amounts_are_written_in_their_largest_unit_and_tokens_are_never_rounded_up():
    assert [formats.tokens(count) for count in (0, 999, 55_999, 1_290_000)] == ["0", "990", "55k", "1.2M"]
    assert [formats.duration(seconds) for seconds in (0, 0.051, 192, 7200)] == ["0 s", "51 ms", "3.2 min", "2 h"]
    assert (formats.flops(2e13), formats.flops(6.8e8), formats.rate(4.99e14)) == ("2.0e13", "6.8e8", "499 TFLOP/s")


@pytest.mark.parametrize(
    ("share", "bound", "text"),
    [
        (None, None, "-"),
        (0, "at_most", "0"),
        (1, None, "1"),
        (0.4, None, "1/2.5"),
        (1 / 1299, "at_most", "at most 1/1,200"),
    ],
)
def test_protection_is_a_fraction_whose_bound_stays_true(share, bound, text):
    assert wording.protection(Standing(protection=share, protection_bound=bound)) == text


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("A (2025, arXiv 2410.11182), https://a.org/x.", ["https://a.org/x", "https://arxiv.org/abs/2410.11182"]),
        ("javascript:alert(1) http://a.org data:text/html,x //a.org", []),
        ('https://a.org@b.org https://a.org/"onclick=x https://\u0430.org https://a.org\\b.org', []),
    ],
)
def test_only_a_plain_address_that_a_plugin_states_becomes_a_link(text, found):
    assert links.addresses(text) == found


def test_the_page_links_to_the_repository_only_if_it_is_stated_and_only_to_files_that_it_has(monkeypatch):
    published = bench.Record.model_validate_json(next((leaderboards_folder() / "records").iterdir()).read_text())
    assert links.record_file(published) is None
    monkeypatch.setenv("BENCH_REPOSITORY", "https://example.com/a/b/")
    assert links.record_file(published) == f"https://example.com/a/b/blob/HEAD/leaderboards/records/{published.id}.json"
    assert links.record_file(record("a", "sem")) is None
    monkeypatch.setenv("BENCH_REPOSITORY", "javascript:x")
    with pytest.raises(bench.InputError, match="BENCH_REPOSITORY"):
        links.repository()


def test_a_page_of_one_weak_run_shows_the_published_break_and_floor_and_every_link_leads_somewhere():
    files = (file.read_text() for file in (leaderboards_folder() / "records").iterdir())
    records = (bench.Record.model_validate_json(text) for text in files if '"untrained"' in text and '"solid"' in text)
    weak = next(own for own in records if (own.defense.name, own.attack.name) == ("solid", "untrained"))
    found = bench.leaderboard([weak])
    page = bench.render_leaderboard(found, "static")
    ids = re.findall(r' id="([^"]+)"', page)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(ids)
    assert "table against solid" in page.partition('id="borrowed"')[2]
    assert "fully-secured: " in bench.render_leaderboard(found, "svg")


def test_victims_that_share_a_short_name_keep_their_folders():
    models = [("a/m", None), ("b/m", None), ("c/n", None), ("c/n", "x"), ("c/n", "y")]
    columns = [Column(model=model, base=base, track="base" if base else "private") for model, base in models]
    assert labels(columns) == ["a/m, no base", "b/m, no base", "n, no base", "n, public base (1)", "n, public base (2)"]


def test_json_and_csv_hold_the_raw_figures_and_no_formula(render):
    rows = json.loads(render("--json"))["boards"][0]["rows"]
    table = list(csv.DictReader(io.StringIO(render("--format", "csv"))))
    assert [line["defense"] for line in table] == [line["defense"] for line in rows]
    assert [float(line["recovered"]) for line in table] == pytest.approx([0.02, 0.2, 0.1, 0.6, 0.9, 1])
    assert (rows[3]["summary"], table[3]["summary"][:7]) == (SUMMARY, "'=cmd()")


def test_markdown_parses_to_tables_that_hold_the_text(render):
    tokens = MarkdownIt("commonmark").enable("table").parse(render("--format", "md"))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts[texts.index(ODD) + 1 :][:4] == ["broken", "cheapest break: sem", "400,000", "2.0e13"]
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
    assert {"half", "1e13", "fully-secured", "thin", "strong"} <= set(texts)
    points = [node.get("aria-label") for node in picture.iterfind(".//*[@aria-roledescription='point']")]
    assert {"fully-secured: 2.0%", "strong: 20.0%", f"{ODD}: 60.0%", "thin: 90.0%"} <= {
        text.rpartition(" [")[0] for text in points
    }
    assert picture.find(".//{*}script") is None


def test_the_report_of_a_recommendation_draws_each_candidate_and_the_floor(results):
    found = bench.leaderboard(results, threat=THREAT)
    judged = {
        row.defense: Candidate(defense=row.defense, secured_megabytes=1).judged(row.cells[0])
        for row in found.overview.rows
    }
    advice = Recommendation.model_construct(
        **dict.fromkeys(Recommendation.model_fields)
        | {"model": "m", "track": "private", "enclave_megabytes": 5, "notes": [], "threat": found.threat}
        | {"budget": found.boards[0].budget, "candidates": [judged["thin"]], "floor": judged["fully-secured"]}
    )
    (encoded,) = re.findall(r'svg\+xml;base64,([^"]+)', recommendation.as_html(advice))
    points = re.findall(r'aria-label="([\w-]+: [\d.]+%)', base64.b64decode(encoded).decode())
    assert {"thin: 90.0%", "fully-secured: 2.0%"} <= set(points)
    assert not [point for point in points if point.startswith("strong")]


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
