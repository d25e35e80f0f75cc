"""The published report, rendered by today's code and opened in a browser."""

import html
import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import helpers
import pandas as pd
import pytest
from stablib.replication.report.overview import TOPICS
from stablib.replication.report.overview.finding import answer

from stablib.replication.report import latex
from stablib.replication.report.pages import write_report
from stablib.replication.study import paper_b
from stablib.replication.study.claims import claims_table
from stablib.replication.study.tables import read_table

ROOT = Path(__file__).parents[3]
PUBLISHED = ROOT / "reports" / "cpu"
# What sticks out of the window, unless a box around it scrolls.
CLIPPED = """() => [...document.querySelectorAll('body *')].filter(e => {
    if (e.getBoundingClientRect().right <= innerWidth + 1) return false;
    for (let p = e.parentElement; p; p = p.parentElement)
        if (getComputedStyle(p).overflowX == 'auto') return false;
    return true;
}).map(e => e.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_report(shutil.copytree(PUBLISHED, tmp_path_factory.mktemp("a #1") / "é")).parent


@pytest.fixture(scope="module")
def browser():
    with helpers.browser() as opened:
        yield opened


def headlines(page):
    found = re.findall(r'<h3 id="(.*?)"><a .*?>(.*?)</a>', page.read_text())
    return [html.unescape(text) for anchor, text in found if anchor in TOPICS]


@pytest.mark.slow
def test_links_lead_somewhere_and_nothing_is_fetched_or_clipped(report, browser):
    tab, requests = browser.new_context(java_script_enabled=False).new_page(), []
    tab.on("request", lambda request: requests.append(request.url))
    pages, anchors, links = sorted(report.glob("*.html")), {}, set()
    for page in pages:
        tab.goto(page.as_uri())
        tab.evaluate("document.querySelectorAll('details').forEach(e => e.open = true)")
        anchors[page] = tab.evaluate("[...document.querySelectorAll('[id]')].map(e => e.id)")
        assert len(anchors[page]) == len(set(anchors[page])), page
        links |= set(tab.evaluate("[...document.links].map(e => e.href)"))
        assert tab.evaluate("[...document.images].every(e => e.naturalWidth && e.alt)"), page
        for width in (1280, 375):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate(CLIPPED) == [], (page, width)
    assert len(pages) == 9 and requests == [page.as_uri() for page in pages]
    assert "<script" not in "".join(page.read_text() for page in pages)
    for link in map(urlsplit, links):
        if link.scheme == "file":
            target = Path(unquote(link.path))
            assert target.is_file(), link
            assert not link.fragment or link.fragment in anchors[target], link
    tab.evaluate("document.querySelector('h1').style.width = '500px'")
    assert tab.evaluate(CLIPPED)


@pytest.mark.slow
def test_a_reader_moves_the_width_and_hides_the_code_in_the_dark(report, browser):
    tab = browser.new_context(java_script_enabled=False, color_scheme="dark").new_page()
    tab.goto((report / "index.html").as_uri())
    red = tab.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]
    assert int(red) < 50
    table = pd.read_csv(report / "tables" / "stability.csv")
    rows = table.query(
        "dataset == 'MNIST' and depth == 4 and split == 'test' and bound == 'attack'"
    )
    shown, images = tab.locator("#explorer-1 .stop:visible"), set()
    for width, mean in rows.groupby("width")["mean"].mean().items():
        tab.locator("#explorer-1").get_by_label(str(width), exact=True).check()
        assert f"{mean:.3g}, attacked" in shown.inner_text()
        images.add(shown.locator("img").first.get_attribute("src"))
    assert len(images) == rows["width"].nunique()
    tab.goto((report / "04_stability_estimation.html").as_uri())
    assert tab.locator(".highlight:visible").count()
    tab.get_by_label("Hide all code").check()
    assert not tab.locator(".highlight:visible").count()


def test_every_claim_and_figure_has_its_files(report):
    index = (report / "index.html").read_text()
    claims = pd.read_csv(report / "claims.csv")
    rows = len(claims) + len(pd.read_csv(report / "checks.csv"))
    assert len(re.findall(r'evidence"><a href="0\d_\w+\.html#', index)) == rows
    assert (report / "claims.tex").read_text().count(r"\tabularnewline") == len(claims)
    for page in report.glob("[0b]*.html"):
        assert page.read_text().count("<figure") == page.read_text().count('.pdf">PDF') > 0, page
    assert sum(path.stat().st_size for path in PUBLISHED.rglob("*.*")) < 25e6


def test_the_readme_has_the_overviews_findings(report):
    readme = " ".join((ROOT / "README.md").read_text().split())
    section = readme.partition("## Findings")[2].partition("## ")[0]
    listed = re.findall(r"- \*\*(.*?)\.\*\*", section)
    assert listed == headlines(report / "index.html") == headlines(PUBLISHED / "index.html") != []


def test_a_finding_follows_its_table(tmp_path):
    table = read_table(PUBLISHED / "tables" / "stability.csv")
    table["mean"] /= table["width"]
    table.to_csv(tmp_path / "stability.csv", index=False)
    finding = TOPICS["stability-and-width"](tmp_path, claims_table(tmp_path))
    assert finding.headline == "Wider networks are less stable under attack"
    table["mean"] *= table["width"] ** 3
    table.to_csv(tmp_path / "stability.csv", index=False)
    finding = TOPICS["stability-and-width"](tmp_path, claims_table(tmp_path))
    assert "On MNIST and CIFAR-10 a rise is proven" in " ".join(finding.sentences)


@pytest.mark.parametrize(
    ("verdicts", "headline"),
    [
        (["not tested"], "These runs do not test whether it rises"),
        (["supported", "not tested"], "It rises"),
        (["contradicted"], "It falls"),
        (["supported", "contradicted"], "Only some of the runs show that it rises"),
        (["inconclusive", "contradicted"], "The runs do not show that it rises"),
    ],
)
def test_a_headline_goes_no_further_than_its_verdicts(verdicts, headline):
    assert answer(pd.DataFrame({"verdict": verdicts}), "it rises", "it falls") == headline


def test_the_maps_effects_are_separated_and_need_the_whole_map():
    levels = {"tau": [0.0201, 4.01], "lr": [0.01, 0.1], "n": [10, 20], "seed": [0, 1]}
    pairs = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    pairs["log10_frobenius"] = 0.5 * (pairs["tau"] > 1) - 0.2 * (pairs["n"] > 10) + pairs["seed"]
    short = pairs.head(2).assign(n=800, log10_frobenius=9.0)
    effects = paper_b.map_effects(pd.concat([short, pairs]))
    assert list(effects["change"]) == pytest.approx([0.5, 0, -0.2])
    assert paper_b.map_effects(pairs.iloc[1:]).empty


def test_text_stays_text_in_latex():
    claims = claims_table(PUBLISHED / "tables")
    assert latex.claims_table(claims).isascii() and "U+" not in latex.claims_table(claims)
    text = latex.claims_table(claims.head(1).assign(scale="\\input{x} 5% & $a_b#\n\nc"))
    assert r"{\textbackslash}input\{x\} 5\% \& \$a\_b\# c" in text
