"""The published report, rendered by today's code and opened in a browser."""

import html
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from urllib.parse import unquote, urlsplit

import helpers
import pandas as pd
import pytest

from stablib.cli import _parser
from stablib.display.exports import with_numbers_apart
from stablib.engine.files import digest, read_json
from stablib.replication.report import latex
from stablib.replication.report.pages import write_report
from stablib.replication.report.runner import plan
from stablib.replication.study import paper_b
from stablib.replication.study.claims import claims_table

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


@pytest.mark.slow
def test_the_first_screen_has_a_finding_and_a_phone_can_read_the_figures(report, browser):
    tab = browser.new_context(java_script_enabled=False).new_page()
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto((report / "index.html").as_uri())
    wide, findings = (tab.locator(name).bounding_box() for name in ("picture img", "table.main"))
    assert wide["y"] + wide["height"] < 800 and wide["width"] > 2 * wide["height"]
    assert findings["y"] < tab.locator("details.warning").bounding_box()["y"]
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.reload()
    assert tab.locator("picture img").bounding_box()["height"] > 2 * 350
    tab.goto((report / "04_stability_estimation.html").as_uri())
    (figure := tab.locator(".zoom img").nth(6)).click()
    assert figure.bounding_box()["width"] > 700 and tab.evaluate(CLIPPED) == []


def test_every_tested_claim_links_to_a_figure_and_every_figure_to_its_file(report):
    index = (report / "index.html").read_text()
    claims = pd.concat(pd.read_csv(report / name) for name in ("claims.csv", "checks.csv"))
    cells = re.findall(r'"verdict ([\w-]+)">[^<]*</span>\n<span class="small evidence">(.*)', index)
    assert len(cells) == len(claims)
    assert all("#figure-" in links for verdict, links in cells if verdict != "not-tested")
    count = (claims["role"] != "check").sum()
    assert (report / "claims.tex").read_text().count(r"\tabularnewline") == count
    for page in report.glob("[0b]*.html"):
        assert page.read_text().count("<figure") == page.read_text().count('.pdf">PDF') > 0, page
    assert sum(path.stat().st_size for path in PUBLISHED.rglob("*.*")) < 25e6


def test_no_page_mentions_a_notebook_that_it_does_not_link(report):
    for page in report.glob("*.html"):
        text = re.sub(r"(?s)<pre>.*?</pre>", "", page.read_text())
        assert re.findall(r"[Nn]otebooks? \d.{30}", text) == [], page


def test_the_footers_commands_give_the_published_grids(report):
    commands = re.findall(r"<code>stablib (run \w.*?)</code>", (report / "index.html").read_text())
    grids = {}
    for command in commands:
        options = vars(_parser().parse_args(shlex.split(html.unescape(command))))
        values = dict(options["parameters"]) | {"profile": options["profile"]}
        grids |= {lab.notebook: digest(asdict(lab.grid)) for lab in plan(options["steps"], values)}
    settings = {path.stem: read_json(path) for path in PUBLISHED.glob("settings/*.json")}
    assert grids == {step: digest(record["grid"]) for step, record in settings.items()}


def test_exported_tables_hold_numbers():
    cells = ["−1.50 ± 0.20", "undefined", "2.00 (only 1 of 3 runs)"]
    table = pd.DataFrame({"name": ["007", "1 a", "b"], "mean": cells})
    table["ours"] = ["+42% a doubling [+34, +50]", "0.5 [−0.1, 1.1]: why", "not tested"]
    apart = with_numbers_apart(table).astype(object).fillna(9).to_dict("list")
    assert apart == {
        "name": ["007", "1 a", "b"],
        **{"mean": [-1.5, 9, 2], "mean, sd": [0.2, 9, 9]},
        "mean, note": [9, "undefined", "(only 1 of 3 runs)"],
        **{"ours": [42, 0.5, 9], "ours, low": [34, -0.1, 9], "ours, high": [50, 1.1, 9]},
        "ours, note": ["% a doubling", "why", "not tested"],
    }
    for path in PUBLISHED.glob("exports/*/*.csv"):
        assert not re.search(r"\d ± \d|(^|,)'[-+]\d", path.read_text(), re.M), path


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
    text = latex.claims_table(claims.head(1).assign(claim="\\input{x} 5% & $a_b#\n\nc"))
    assert r"{\textbackslash}input\{x\} 5\% \& \$a\_b\# c" in text
