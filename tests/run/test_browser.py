"""The reports in Chromium, on a host with no route out."""

import shutil

import pytest

from tests.support.processes import Process

HOSTILE = "<img src=x onerror=alert(1)>"
REWARD = f"def score(text, row):\n    return {{'vowels': sum(map(text.count, 'aeiou')), {HOSTILE!r}: 0.25}}\n"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
OUTSIDE_THEIR_CHART = """[...document.querySelectorAll('figure')].filter(figure => {
    const box = figure.getBoundingClientRect();
    return box.height < 50 || [...figure.querySelectorAll('text, polyline, path')].some(part => {
        const own = part.getBoundingClientRect();
        return own.left < box.left - 1 || own.right > box.right + 1 || own.top < box.top || own.bottom > box.bottom + 1;
    });
}).map(figure => figure.innerText)"""


def look_at(browser_path, files):
    from playwright.sync_api import sync_playwright

    seen = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path, args=QUIET).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        for file in files:
            page.goto(file.as_uri())
            for width in (390, 1280):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert page.evaluate(OUTSIDE_THEIR_CHART) == []
            for folded in page.locator("details:not([open]) > summary").all()[:1]:
                folded.click()
            assert page.locator("img, script").count() == 0
            seen.append(page.inner_text("body"))
        assert requests == [file.as_uri() for file in files]
    return seen


def test_a_run_and_a_comparison_show_what_they_should_and_fetch_nothing(runs, hosts):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    (runs.root / "score.py").write_text(REWARD)
    runs.data.write_text(f"prompt,answer\n{HOSTILE},expected {HOSTILE}\nb,c\nd,e\n")
    common = f"reward={runs.root}/score.py:score", f"data.val={runs.data}"
    runs.train("one", *common)
    runs.train("two", *common, "optim.lr=0.02", "run.steps=2")
    both = runs.root / "both.html"
    assert runs.main(["report", runs.root / "one", runs.root / "two", "--out", both]).out == f"{both}\n"
    with Process(hosts[0]) as browser:
        one, comparison = browser.call(look_at, chromium, [runs.root / "one" / "report.html", both])
    for words in (
        *(f"model\t{runs.model}", "state\tfinished", "steps\t3 of 3", "optim.lr\t0.003", "validation reward"),
        *("Groups with equal rewards", "Replies cut off", "Validation samples, before and after", "step 0, reward"),
        *(f"expected answer\nexpected {HOSTILE}", f"{HOSTILE}: 0.25"),
    ):
        assert words in one
    for words in ("optim.lr\t0.003\t0.02", "state\tfinished\tfinished", f"■ {runs.root / 'two'}", "Validation reward"):
        assert words in comparison
    assert "rollout.n" not in comparison


def test_the_command_refuses_what_is_no_run_or_no_page(runs):
    assert "is not a run's folder" in runs.main(["report", runs.root]).err
    (runs.root / "origin.json").write_text("{}")
    assert "must end in .html" in runs.main(["report", runs.root, "--out", runs.data]).err
    assert "origin.json is damaged" in runs.main(["report", runs.root, "--out", runs.root / "page.html"]).err
