import shutil
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import parse_qs

import pytest
from helpers import TINY, write_run
from playwright.sync_api import expect, sync_playwright

from repro.cli.main import run
from repro.curves.study import load_study
from repro.importers.results_table import TableOptions
from repro.report.html import render_page
from repro.store.records import Facts, Result
from repro.store.run_folder import METRICS, PROBES, RunFolder

HOSTILE = '</script><img src=x onerror="console.error(1)"> $\\bad$ {data} ' + "long" * 100
CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH"),
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@contextmanager
def opened(browser, path):
    problems = []
    page = browser.new_page()
    page.set_default_timeout(120_000)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def report(browser, tmp_path_factory):
    """The page, and the names of its runs.

    At LR 0.1 `none` degrades on seed 1 alone, and its mean is hidden under the point of `ours`.
    """
    root, names = tmp_path_factory.mktemp("page"), {}
    budget = {"train.steps": 20, "train.batch_size": 4, "train.seq_len": 16}

    def write(name, norm, lr, loss, logit=None, **options):
        folder = write_run(root, norm, lr, loss, **budget, **options)
        facts = replace(folder.header().facts, head_dim=4, seq_len=16, data="poems, bytes")
        folder.write_header(replace(folder.header(), facts=facts))
        names[name] = folder.path.name
        for step, top in ((0, 1.0), (20, logit)) if logit else ():
            signals = {"max_logit": top, "max_logit_capped": top, "entropy": 1 / top}
            signals["saturated"] = float(top > 100)
            folder.append(PROBES, [{"step": step} | {k: [[v, v]] for k, v in signals.items()}])
        return folder

    for seed, loss in enumerate((2.0, 2.5)):
        write(f"best {seed}", "none", 0.01, 2.0, 4.7, seed=seed)
        write(f"none {seed}", "none", 0.1, loss, 1e6 if seed else 5.0, seed=seed)
        write("", "ours", 0.01, 2.125, 3.0, seed=seed)
        write(f"ours {seed}", "ours", 0.1, 2.25, 4.7, seed=seed)
    write("unprobed", HOSTILE, 0.01, 3.0)
    write("diverged", HOSTILE, 0.1, float("nan"))
    (write("waiting", HOSTILE, 1.0, None, status="unfinished").path / METRICS).unlink()
    crashed = write("crashed", "_waiting", 0.1, None, status="failed", size=10**6)
    crashed.write_result(Result(status="failed", error="MemoryError: <b>no room</b>"))
    (root / "table.csv").write_text("norm,size,lr,final_loss\ntheirs,5M,0.1,\n")
    study = load_study([root, root / "table.csv"], options=TableOptions(blank="missing"))
    (root / "index.html").write_text(render_page(study), "utf-8")
    with opened(browser, root / "index.html") as page:
        yield page, names


@pytest.fixture
def page(report):
    yield report[0]
    report[0].evaluate("location.hash = 'top'")
    expect(report[0].locator("#run")).to_be_hidden()


@pytest.fixture
def show(page, report):
    return lambda name: page.evaluate(
        "name => { location.hash = `run=${name}`; }", report[1].get(name, name)
    )


def test_it_gives_one_answer_with_its_budget_and_counts_that_match_the_table(page):
    answer = page.locator("#answer")
    expect(answer.locator(".headline")).to_contain_text(
        "Use any of the variants none, ours, with a learning rate of 0.01."
    )
    expect(answer).to_contain_text("poems, bytes. Each run trains for 20 steps")
    expect(answer).to_contain_text("1,280 tokens")
    expect(answer).to_contain_text(
        "2 of 10 finished runs were unstable (attention logit growth: 1; cause unknown: 1). "
        "1 run crashed."
    )
    counts = page.locator("#panel-1 td[data-label='unstable runs']")
    expect(counts).to_have_text(["1 of 4", "1 of 2", "0 of 4"])
    expect(page.locator("#panel-1 .failures a")).to_have_text(["LR 0.1, seed 1", "LR 0.1, seed 0"])
    expect(page.locator("#progress")).to_contain_text("10 of 13 runs")


def test_a_run_has_an_address_that_survives_back_and_reload(page, report):
    title = page.locator("#run-title")
    page.locator(".failures a").first.click()
    expect(title).to_have_text("none, LR 0.1, seed 1")
    assert page.url.endswith(f"#run={report[1]['none 1']}")
    page.get_by_role("link", name="seed 0 (stable)").click()
    expect(title).to_have_text("none, LR 0.1, seed 0")
    page.go_back()
    page.reload()
    expect(title).to_have_text("none, LR 0.1, seed 1")
    expect(page.locator("#diagnosis")).to_contain_text("model.width=98304")
    expect(page.locator("#diagnosis")).to_contain_text("All 2 heads had collapsed at step 20")
    page.get_by_role("button", name="Close").click()
    page.wait_for_url("**/index.html#")
    page.go_back()
    expect(title).to_be_visible()


def test_a_comparison_names_the_sizes_and_is_one_step_back(page, show, report):
    show("none 1")
    choice, title = page.get_by_label("Compare with"), page.locator("#run-title")
    for _ in range(3):
        before = page.url
        choice.press("ArrowDown")
        page.wait_for_url(lambda url, before=before: url != before)
    page.go_back()
    expect(title).to_have_text("none, LR 0.1, seed 1")
    choice.select_option(report[1]["crashed"])
    expect(title).to_have_text("A: model.width=98304, none, LR 0.1, seed 1")
    expect(page.locator("#other h2")).to_contain_text("B: model.width=1000000, ")


def test_a_plot_drops_ticks_that_would_touch(page):
    axis = "{ tickvals: [0.001, 0.01, 0.0105, 0.1], ticktext: ['0.001', '0.01', '0.0105', '0.1'] }"
    assert page.evaluate(f"withSpacedTicks({axis}, 600).tickvals") == [0.001, 0.01, 0.1]


def test_two_runs_are_seen_together_on_one_colour_scale(page, show, report):
    show("none 1")
    page.get_by_label("Compare with").select_option(report[1]["ours 1"])
    expect(page.locator("#other h2")).to_have_text("B: ours, LR 0.1, seed 1")
    assert page.url.endswith(f"&vs={report[1]['ours 1']}")
    maps = page.locator("#run .max_logit").evaluate_all(
        "nodes => nodes.map(({_fullData: [map]}) => [map.zmin, map.zmax, map.z[0][1]])"
    )
    assert maps == [[0, 6, 6], [0, 6, pytest.approx(0.672, abs=1e-3)]]
    expect(page.locator("#run .training-loss .trace")).to_have_count(4)


def test_the_overview_shows_each_variants_attention(page):
    logits = page.locator("#panel-1 .attention .plot").first
    page.get_by_label("LR of the attention curves").select_option("0.01")
    assert logits.evaluate("node => node.data.map(line => line.y)") == [[1, 4.7], [1, 3]]


def test_a_marked_point_opens_the_run_that_failed(page):
    ring = page.locator("#panel-1 .loss-plot .scatterlayer .point").first
    ring.scroll_into_view_if_needed()
    box = ring.bounding_box()
    assert box["width"] > 12
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#run-title")).to_have_text("none, LR 0.1, seed 1")


def test_a_run_says_what_it_lacks_and_labels_stay_text(page, show):
    for name, words in {
        "waiting": "Its status is: unfinished.This run has no logs.",
        "crashed": "It crashed with MemoryError: <b>no room</b>",
        "size=5M, theirs, LR 0.1": "no logs: it is a row of a table",
        "gone": "no run named gone",
        "diverged": "no attention logs",
    }.items():
        show(name)
        expect(page.locator("#run")).to_contain_text(words)
    expect(page.locator("#run .annotation")).to_have_text("diverged")
    assert page.locator(".training-loss").evaluate("node => node.layout.shapes[0].x0") == 20
    expect(page.locator("#run-title")).to_contain_text(HOSTILE)
    expect(page.locator("td.name").nth(1)).to_have_text(f"{HOSTILE} (incomplete)")
    expect(page.locator("img")).to_have_count(0)


def test_nothing_is_cut_off_on_a_phone_and_a_drag_does_not_zoom(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    beyond = "nodes => nodes.filter(n => n.getBoundingClientRect().right > 390).length"
    assert page.locator("td, .chip, .plot, main p, .legend button").evaluate_all(beyond) == 0
    area = page.locator("#panel-1 .loss-plot .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    assert box["width"] > 280 and box["height"] > 200
    page.mouse.move(box["x"] + 100, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 150)
    page.mouse.up()
    assert page.locator(".loss-plot").first.evaluate("node => node.layout.xaxis.autorange")
    page.get_by_role("navigation").get_by_text("size=5M").click()
    expect(page.locator("#panel-3 h2")).to_be_in_viewport()
    page.set_viewport_size({"width": 1280, "height": 720})


def test_printing_draws_every_plot_to_fit_the_paper(page):
    widths = page.evaluate("""() => {
        const plots = [...document.querySelectorAll("main .plot")];
        Plotly.purge(plots.at(-1));  // as if it had never come into view
        dispatchEvent(new Event("beforeprint"));
        return plots.map((node) => node.querySelector("svg").width.baseVal.value);
    }""")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert widths == [660, 330, 330, 660, 660]


def test_a_sweeps_page_leads_with_the_answer_and_opens_each_run(browser, tmp_path):
    grid = ["norm=none,layernorm", "optim.lr=1e-2,1,1e30", "model.width=16,32", "train.steps=20"]
    options = "run.workers=1", "probe.each_step=true", f"out_dir={tmp_path}"
    assert run(["train", "-m", *TINY, *grid, *options]) == 0
    with opened(browser, tmp_path / "report/index.html") as page:
        expect(page.locator("#answer")).to_contain_text("with a learning rate of 0.01")
        expect(page.locator("#variants dt")).to_have_text(["none", "layernorm"])
        expect(page.locator("#size-plot .scatterlayer .trace")).to_have_count(2)
        expect(page.locator("button.chip")).to_have_count(12)
        page.get_by_label("none, LR 1, seed 0").first.click()
        expect(page.locator("#diagnosis")).to_contain_text("attention logit growth")
        expect(page.locator("#diagnosis code")).to_contain_text(["norm=layernorm", "repro cure "])
        expect(page.locator("#run .heatmaplayer image")).to_have_count(2)
        folder = RunFolder(tmp_path / "runs" / parse_qs(page.url.partition("#")[2])["run"][0])
        batches = page.locator("#run .attention .plot").first.evaluate("node => node.data[0].y")
        assert batches == pytest.approx([row["max_logit"] for row in folder.read(METRICS)], 1e-3)
        assert page.locator("#run .entropy").evaluate("node => node.data[0].x") == [*range(1, 21)]
        page.get_by_role("button", name="Close").click()
        page.get_by_label("none, LR 1e+30, seed 0").first.click()
        expect(page.locator("#diagnosis")).to_contain_text("not finite")
    assert (tmp_path / "report/sensitivity_vs_size.pdf").read_bytes().startswith(b"%PDF")


def test_a_printed_comparison_keeps_its_title(page, report):
    page.evaluate(
        "hash => { location.hash = hash; }", "run={none 1}&vs={ours 1}".format(**report[1])
    )
    expect(page.locator("#other h2")).to_be_visible()
    page.locator("#run").evaluate("node => { node.scrollTop = 400; }")
    page.emulate_media(media="print")
    top = page.locator("#run-title").evaluate("node => node.getBoundingClientRect().top + scrollY")
    hidden = page.locator("#run").evaluate("node => node.scrollHeight - node.clientHeight")
    page.emulate_media(media="screen")
    assert 0 <= top < 50
    assert hidden <= 1


def test_the_keyboard_walks_through_the_comparisons_and_keeps_its_place(page, show):
    show("none 1")
    choice, seen = page.get_by_label("Compare with"), set()
    choice.focus()
    for _ in range(4):
        before = page.locator("#other").text_content()
        page.keyboard.press("ArrowDown")
        expect(page.locator("#other")).not_to_have_text(before)
        seen.add(choice.input_value())
    assert len(seen) == 4
    beside = page.get_by_role("link", name="its best LR")
    beside.press("Enter")
    expect(page.locator("#other h2")).to_have_text("B: none, LR 0.01, seed 1")
    expect(beside).to_be_focused()


def test_odd_runs_stay_readable(browser, tmp_path):
    def write(lr, logits, saturated):
        folder = write_run(tmp_path, "none", lr, 2.0)
        folder.write_header(replace(folder.header(), facts=Facts(9, head_dim=4, seq_len=16)))
        folder.append(PROBES, [
            {"step": step, "max_logit": [pair], "entropy": [[1, 1]], "saturated": [shares]}
            | {"max_logit_capped": [pair]}
            for step, pair, shares in zip((0, 10, 20), logits, saturated, strict=True)
        ])  # fmt: skip
        return folder

    calm = write(0.01, [[3, 3], [20, 3], [45, 3]], [[0, 0]] * 3)
    lossless = write(0.1, [[3, 3], [90, -1000], [900, 900]], [[0, 0], [1, 1], [1, 1]])
    (lossless.path / METRICS).unlink()
    exploded = write_run(tmp_path, "none", 1.0, None, status="unfinished")
    exploded.append(METRICS, [{"step": 21, "loss": 1e8}])
    (tmp_path / "index.html").write_text(render_page(load_study([tmp_path])), "utf-8")
    with opened(browser, tmp_path / "index.html") as page:
        page.evaluate(f"location.hash = 'run={calm.path.name}&vs={exploded.path.name}'")
        logits = page.locator("#run .attention .plot").first
        expect(logits.locator(".ytick", has_text="40")).to_have_count(1)
        assert page.locator(".training-loss").evaluate("node => node.layout.yaxis.range[1]") < 20
        page.evaluate(f"location.hash = 'run={lossless.path.name}'")
        expect(page.locator("#diagnosis")).to_contain_text("The collapse had begun by step 10")
        assert page.locator("#run .max_logit").evaluate("node => node.data[0].z[1][1]") == 3
