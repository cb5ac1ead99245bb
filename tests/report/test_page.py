"""The page, in a real browser."""

import shutil

import pytest
from made_up_records import THREAT, row
from odd_results import ODD, stored_in

import bench

SCREENS = [(1280, 800, "light"), (375, 740, "dark")]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    tuned = {"model": "some/tuned", "base": "some/model", "group": "tuned"}
    more = [
        row("solid", "base-fill", 0.95, secured=0.03, **tuned),
        row("strong", "base-distill", 0.1, secured=0.3, **tuned),
    ]
    folder = stored_in(tmp_path_factory.mktemp("page"), *more)
    page = bench.render_leaderboard(bench.leaderboard(folder, threat=THREAT), "html")
    (file := folder / "page.html").write_text(page, "utf-8")
    return file.as_uri()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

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


def shown(page):
    return page.locator("#overview tbody tr:visible th").all_text_contents()


def test_the_overview_leads_and_a_table_draws_once_it_is_unfolded(page):
    assert page.locator("#overview tbody tr").nth(3).bounding_box()["y"] < page.viewport_size["height"]
    words = page.locator("#overview tr", has_text="thin").inner_text().split()
    assert " ".join(words) == "thin broken 90% by sem-tuned enclave MB: 3.00"
    assert not page.locator(".ranking").first.is_visible()
    page.locator("#setting-1 > summary").click()
    page.wait_for_function("() => document.querySelectorAll('.chart svg').length === 3")
    assert page.locator(".role-legend").count() == 3
    assert page.locator(".ranking .defense").nth(2).text_content() == ODD
    page.locator(".chart svg").first.get_by_text("90%", exact=True).click()
    assert "--defense thin --attack sem-tuned" in page.locator(".setting details[open] pre").text_content()
    page.locator(".chart svg").first.get_by_text("60%", exact=True).first.hover()
    assert ODD in page.locator("#vg-tooltip-element.visible").text_content()


def test_the_keyboard_filters_and_opens_a_card_and_the_address_keeps_both(page):
    keys = page.keyboard
    keys.press("Tab")
    keys.type("b")
    assert shown(page) == ["strong", "solid"]
    assert page.get_by_role("status").inner_text() == "tuned, base: strong held against the threat."
    keys.press("Tab")
    keys.press("Tab")
    keys.type("5")
    keys.press("Enter")
    for key in ("Tab", "Tab", "Enter"):
        keys.press(key)
    page.wait_for_selector("#defense-solid[open]")
    assert page.url.endswith("?track=base&enclave=5#defense-solid")

    shared = page.url
    page.goto("about:blank")
    page.goto(shared)
    assert shown(page) == ["solid"]
    assert page.get_by_role("status").inner_text() == "tuned, base: every defense that fits is broken."
    card = page.locator(".card[open]").inner_text()
    for text in (
        "A Middle Path",
        "resists distillation",
        "base-fill recovers 95.0%",
        "enclave MB 3.00",
        "--attack base-fill",
    ):
        assert text in card


def test_a_model_and_a_size_leave_what_fits_and_a_wrong_address_hides_nothing(page, address):
    everything = shown(page)
    page.get_by_label("Model").select_option("some/model")
    page.get_by_label("Enclave MB").fill("60")
    assert shown(page) == ["strong", ODD, "thin", "unfinished", "none"]
    assert page.get_by_role("status").inner_text() == "model, private: strong held against the threat."
    page.get_by_label("Enclave MB").fill("10")
    assert page.get_by_role("status").inner_text() == (
        "model, private: no defense that fits has held. Not broken so far, but not shown to be safe: unfinished."
    )
    assert "%" not in page.locator("#overview tr", has_text="unfinished").inner_text()
    page.get_by_role("link", name=ODD).click()
    assert "<img src=x" in page.locator(".card[open]").inner_text()
    page.goto(f"{address}?track=other&model=<b>&enclave=much")
    assert shown(page) == everything


def test_going_back_restores_the_filters_of_that_address(page):
    page.get_by_label("Enclave MB").fill("60")
    before = shown(page)
    page.get_by_role("link", name="thin").click()
    page.get_by_label("Enclave MB").fill("1")
    page.go_back()
    assert (page.get_by_label("Enclave MB").input_value(), shown(page)) == ("60", before)
