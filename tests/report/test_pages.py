"""The published report, rendered by today's code and opened in a browser."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import helpers
import pytest

from stablib.lab import PUBLISHED
from stablib.lab.claims import read_claims
from stablib.report import latex, pages, runner

# What sticks out of the window, unless a box around it scrolls.
CLIPPED = """() => [...document.querySelectorAll('body *')].filter(e => {
    if (e.getBoundingClientRect().right <= innerWidth + 1) return false;
    for (let p = e.parentElement; p; p = p.parentElement)
        if (getComputedStyle(p).overflowX == 'auto') return false;
    return true;
}).map(e => e.outerHTML.slice(0, 80))"""
# Tables and formulas that a reader would have to scroll.
CUT = """() => [...document.querySelectorAll('.output_html, .wide')]
    .filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText.slice(0, 60))"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = shutil.copytree(PUBLISHED, tmp_path_factory.mktemp("a #1") / "é")
    for path in runner._executed(PUBLISHED):
        shutil.copy(path, folder)
    pages.write_pages(folder, folder)
    return folder


@pytest.fixture(scope="module")
def browser():
    with helpers.browser() as opened:
        yield opened


@pytest.mark.slow
def test_links_lead_somewhere_and_nothing_is_fetched_or_clipped(report, browser):
    tab, requests = browser.new_context(java_script_enabled=False).new_page(), []
    tab.on("request", lambda request: requests.append(request.url))
    files, anchors, links = sorted(report.glob("*.html")), {}, set()
    for page in files:
        tab.goto(page.as_uri())
        tab.evaluate("document.querySelectorAll('details').forEach(e => e.open = true)")
        anchors[page] = tab.evaluate("[...document.querySelectorAll('[id]')].map(e => e.id)")
        assert len(anchors[page]) == len(set(anchors[page])), page
        links |= set(tab.evaluate("[...document.links].map(e => e.href)"))
        assert tab.evaluate("[...document.images].every(e => e.naturalWidth && e.alt)"), page
        for width in (1280, 375):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate(CLIPPED) == [], (page, width)
        tab.set_viewport_size({"width": 390, "height": 800})
        assert tab.evaluate(CUT) == [], page
    assert len(files) == 16 and requests == [page.as_uri() for page in files]
    assert "<script" not in "".join(page.read_text() for page in files)
    for link in map(urlsplit, links):
        if link.scheme == "file":
            target = Path(unquote(link.path))
            assert target.is_file(), link
            assert not link.fragment or link.fragment in anchors[target], link
    tab.evaluate("document.querySelector('h1').style.width = '500px'")
    assert tab.evaluate(CLIPPED)
    tab.evaluate("document.querySelector('.output_html table').style.minWidth = '500px'")
    assert tab.evaluate(CUT)


@pytest.mark.slow
def test_a_reader_hides_the_code_in_the_dark(report, browser):
    tab = browser.new_context(java_script_enabled=False, color_scheme="dark").new_page()
    tab.goto((report / "index.html").as_uri())
    red = tab.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]
    assert int(red) < 50
    tab.goto((report / "04_stability_estimation.html").as_uri())
    assert tab.locator(".highlight:visible").count()
    tab.get_by_label("Hide all code").check()
    assert not tab.locator(".highlight:visible").count()


@pytest.mark.slow
def test_the_first_screen_has_a_finding_and_a_phone_can_read_the_figures(report, browser):
    tab = browser.new_context(java_script_enabled=False).new_page()
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto((report / "index.html").as_uri())
    for width in (1280, 390):
        tab.set_viewport_size({"width": width, "height": 800})
        box = tab.locator("p", has_text="Our runs do not bear out").bounding_box()
        assert box["y"] + box["height"] < 800
    tab.goto((report / "04_stability_estimation.html").as_uri())
    (figure := tab.locator(".zoom img").nth(3)).click()
    assert figure.bounding_box()["width"] > 700 and tab.evaluate(CLIPPED) == []


@pytest.mark.slow
def test_an_answer_stays_out_of_sight_until_it_is_asked_for(report, browser):
    tab = browser.new_context(java_script_enabled=False).new_page()
    tab.goto((report / "01_signed_distance.html").as_uri())
    answer = tab.get_by_text("No. None can pass 1")
    assert not answer.is_visible()
    tab.get_by_text("Answer", exact=True).last.click()
    assert answer.is_visible()


def test_every_claim_links_to_a_figure_and_every_figure_to_its_file(report):
    claims, index = read_claims(report), (report / "index.html").read_text()
    assert all("#figure-" in link and f'href="{link}"' in index for link in claims["link"])
    count = (claims["role"] != "check").sum()
    assert (report / "claims.tex").read_text().count(r"\tabularnewline") == count
    for page in report.glob("*.html"):
        assert page.read_text().count("<figure") == page.read_text().count('.pdf">PDF'), page


def test_no_page_mentions_a_notebook_that_it_does_not_link(report):
    for page in report.glob("*.html"):
        text = re.sub(r"(?s)<pre>.*?</pre>", "", page.read_text())
        assert re.findall(r"[Nn]otebooks? \d.{30}", text) == [], page


def test_exported_tables_hold_numbers():
    paths = list(PUBLISHED.glob("exports/*/*.csv"))
    assert paths and not [
        p for p in paths if re.search(r"\d ± \d|(^|,)'[-+]\d", p.read_text(), re.M)
    ]


def test_text_stays_text_in_latex():
    claims = read_claims(PUBLISHED)
    assert latex.claims_table(claims).isascii() and "U+" not in latex.claims_table(claims)
    text = latex.claims_table(claims.head(1).assign(claim="\\input{x} 5% & $a_b#\n\nc"))
    assert r"{\textbackslash}input\{x\} 5\% \& \$a\_b\# c" in text
