"""The page, in a real browser."""

import shutil

import pytest
from made_up_records import THREAT, record
from odd_results import ODD, stored_in
from playwright.sync_api import expect, sync_playwright

import bench

TUNED = "?model=some%2Ftuned&track=base"
SCREENS = [(1280, 800, "light"), (375, 740, "dark")]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    tuned = {"model": "some/tuned", "base": "some/model", "group": "tuned"}

    def rung(defense, recovered, flops, **fields):
        spent = {"query_tokens": int(flops / 1e8), "flops": flops}
        return record(defense, "base-distill", recovered, budget=spent, cost=spent, **tuned, **fields)

    more = [
        [record("solid", "base-fill", 0.95, secured=0.03, cost={}, **tuned)],
        [rung("deep", share, flops, secured=0.3) for share, flops in [(0.2, 1e10), (0.4, 1e11), (0.7, 1e12)]],
        [rung("fully-secured", share, flops, secured=1) for share, flops in [(0.1, 1e11), (0.6, 1e13)]],
        [rung("slow", share, flops, secured=0.5, changes_output=True) for share, flops in [(0.3, 1e10), (0.2, 1e12)]],
    ]
    folder = stored_in(tmp_path_factory.mktemp("page"), *more)
    page = bench.render_leaderboard(bench.leaderboard(folder, threat=THREAT), "html")
    (file := folder / "page.html").write_text(page, "utf-8")
    return file.as_uri()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(params=SCREENS, ids=["desk", "phone"])
def page(request, browser, address):
    """It must end with no error, no request and no sideways scrolling, and no plugin's text may have run."""
    width, height, scheme = request.param
    page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=scheme, offline=True)
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url.partition("?")[0]))
    page.goto(address)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (page.evaluate("window.ran"), complaints, set(requests)) == (None, [], {address})
    page.close()


def rows(page, which=""):
    return page.locator(f".victim:visible tbody tr{which} th a").all_text_contents()


def state(page):
    """Return what the address, the form and the answer say."""
    model = page.get_by_role("combobox").evaluate("(select) => select.selectedOptions[0].text")
    fields = (model, page.get_by_label("Enclave MB").input_value())
    return page.url.rpartition(".html")[2], *fields, page.get_by_role("status").inner_text()


def point(page, description):
    return page.locator(f".victim:visible [aria-roledescription=point][aria-label^='{description}']").last


def place(locator):
    """Return where a mark is placed on the screen."""
    return locator.evaluate("(mark) => [mark.getScreenCTM().e, mark.getScreenCTM().f]")


def wait_until_in_view(page, selector):
    top = "(selector) => Math.abs(document.querySelector(selector).getBoundingClientRect().top - 0.4 * innerHeight)"
    page.wait_for_function(f"(selector) => ({top})(selector) <= 0.4 * innerHeight + 1", arg=selector, timeout=5000)


def test_the_picture_leads_with_each_finished_run_on_a_log_axis_and_the_table_follows_by_cost(page):
    page.get_by_role("combobox").select_option("tuned, public base")
    (x1, _), (x2, y2), (x3, y3) = (place(point(page, f"deep: {share}.0%")) for share in (20, 40, 70))
    assert y3 < page.viewport_size["height"]
    assert x2 - x1 == pytest.approx(x3 - x2, abs=1)
    assert place(point(page, "solid: 95.0%"))[0] < x1 < x2
    half = page.locator(".victim:visible .mark-rule.role-mark line").first
    assert place(half)[1] == pytest.approx(y2 + (y3 - y2) / 3, abs=1.5)
    assert place(point(page, "fully-secured: 60.0%"))[0] == pytest.approx(2 * x3 - x2, abs=1)

    lines = page.locator(".victim:visible .mark-line path").evaluate_all(
        "(paths) => paths.map((path) => path.getBoundingClientRect().right)"
    )
    assert sorted(lines)[1:3] == pytest.approx([x3, x3], abs=2), "`deep` and `slow` end at their largest runs."
    assert max(lines) == pytest.approx(2 * x3 - x2, abs=4)

    assert rows(page)[-2:] == ["deep", "solid"]
    cells = page.locator(".victim:visible tr[data-defense=deep] td").all_inner_texts()
    assert (cells[0].strip(), cells[2]) == ("broken", "1/10")
    assert "10k query tokens and 1.0e12 FLOPs" in cells[1]
    assert "2.5 ms of H100 arithmetic" in cells[1]

    point(page, "deep: 70.0%").click()
    record_of_point = page.locator("details:target[open]")
    assert "70.0%" in record_of_point.locator("summary").inner_text()
    wait_until_in_view(page, ":target")
    record_of_point.get_by_role("link", name="base-distill").click()
    assert "It needs only the logits" in page.locator("#attack-base-distill[open]").inner_text()


def test_a_size_greys_out_what_is_too_large_and_back_and_a_shared_address_restore_each_step(page, address):
    first, everything = state(page), rows(page)
    page.get_by_label("Enclave MB").press_sequentially("10")
    second = state(page)
    assert second == (
        "?model=some%2Fmodel&track=private&enclave=10",
        "model, no base",
        "10",
        "Within 10 MB, no defense has held. Not broken so far, but not shown to be safe: unfinished. "
        "Larger ones are greyed out.",
    )
    assert (rows(page), sorted(rows(page, ".too-large"))) == (everything, ["fully-secured", "strong"])
    expect(point(page, "strong: 20.0%")).to_have_attribute("opacity", "0.15")
    unfinished = page.locator("tr[data-defense=unfinished]").inner_text()
    assert ("not broken up to 400k tokens" in unfinished, "%" in unfinished) == (True, False)

    page.locator(".victim:visible").get_by_role("link", name="thin", exact=True).click()
    wait_until_in_view(page, "#defense-thin[open]")
    page.get_by_role("combobox").select_option("tuned, public base")
    last = state(page)
    assert last[0] == f"{TUNED}&enclave=10", "The address has lost the card, which is far from the answer."
    for expected in [(f"{second[0]}#defense-thin", *second[1:]), second, first]:
        page.go_back()
        assert state(page) == expected

    page.goto(address + last[0])
    assert state(page) == last
    wait_until_in_view(page, ".victim:not([hidden]) .answer")
    page.goto("about:blank")
    page.goto(f"{address}{TUNED}#defense-solid")
    page.evaluate("drawing.then(() => {})")
    wait_until_in_view(page, "#defense-solid[open]")
    card = page.locator("#defense-solid")
    assert card.get_by_role("link", name="arxiv.org").get_attribute("href") == "https://arxiv.org/abs/2410.11182"
    card.get_by_role("link", name="tuned, public base").click()
    wait_until_in_view(page, "#filters")
    assert state(page)[:2] == (TUNED, "tuned, public base")


def test_a_wrong_address_says_so_headers_stay_in_view_and_a_plugins_text_stays_text(page, address):
    page.goto(f"{address}?track=other&model=<b>&enclave=much")
    assert page.locator("#unknown").is_visible()
    assert (ODD in rows(page), rows(page, ".too-large")) == (True, [])
    lines = page.locator(".piece:visible").evaluate_all(
        "(pieces) => pieces.filter((piece) => piece.textContent.length < 16).map((piece) => piece.offsetHeight)"
    )
    assert max(lines) < 2 * min(lines), "No short name is broken over two lines."

    box = page.get_by_role("region", name="Overview")
    box.evaluate("(box) => { box.style.maxHeight = '200px'; box.scrollTo(1000, 1000); }")
    assert box.locator("thead th").last.bounding_box()["y"] == pytest.approx(box.bounding_box()["y"], abs=1)

    page.locator("#overview").get_by_role("link", name="odd:").click()
    assert "<img src=x" in page.locator(".card[open]").inner_text()
    page.locator("#setting-1 > summary").click()
    heat_map = page.locator("#setting-1 .chart svg").first
    heat_map.get_by_text("60%", exact=True).first.hover()
    assert ODD in page.locator("#vg-tooltip-element.visible").text_content()
    assert ODD in heat_map.text_content(), "A long name is wrapped, and never cut short."
