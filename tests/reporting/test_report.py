import shutil
from functools import partial

import numpy as np
import pytest
from helpers import RING_WALK_TASK, run_cli, train_tiny_run
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy import ContextualBanditEnv

import retrodream
from retrodream.reporting.charts import compute_binned_means

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert executable, "Chromium is missing: scripts/test installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


def open_page(browser, path, width=1200):
    page, errors = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or errors.append(request.url))
    page.goto(path.resolve().as_uri())
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(video => video.readyState >= 1)")
    assert errors == []
    return page


@pytest.mark.parametrize("width", [1200, 360])
def test_finished_run_report_renders_every_section_offline(browser, airstriker_run, width):
    page = open_page(browser, airstriker_run.path / "report.html", width)
    for expected_text in (
        "random:",
        "Level1",
        "Reconstructions",
        "Latent interpolation",
        "Truth, dream and error",
        "A dream under",
        "Time by activity",
        "negative memory loss is normal",
    ):
        assert expected_text in page.inner_text("body")
    assert page.evaluate("() => [...document.querySelectorAll('video')].map(v => v.videoWidth > 0)") == [True] * 3
    assert page.evaluate("() => [...document.images].map(image => image.naturalWidth > 0)") == [True] * 2
    assert page.locator("svg").count() == 6
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width


def test_comparison_report_escapes_run_names(browser, tmp_path, ring_walk_run):
    names = ["<script>alert(1)", '"><img src=x> $a$']
    directories = [shutil.copytree(ring_walk_run.path, tmp_path / name) for name in names]
    assert run_cli("report", *directories).exit_code == 0
    page = open_page(browser, directories[0] / "report.html", 360)
    assert page.inner_text("h1") == " · ".join(names)
    assert page.locator("script").count() == 0 and page.locator("video").count() == 6


@pytest.mark.parametrize(
    ("stages", "figure_count"), [("collect", 0), ("collect,vision", 3), ("collect,vision,memory", 5)]
)
def test_unfinished_run_report_shows_the_trained_stages(browser, tmp_path, stages, figure_count):
    run = train_tiny_run(RING_WALK_TASK, tmp_path / "run", stages=stages)
    with (run.path / "metrics.jsonl").open("a") as log_file:
        log_file.write('{"minutes": 0.')  # a partly written line
    page = open_page(browser, retrodream.report(run))
    assert "unfinished" in page.inner_text("body") and page.locator("img, video").count() == figure_count


def test_report_uses_stored_frames_if_the_env_cannot_start(tmp_path):
    page = retrodream.report(train_tiny_run(partial(ContextualBanditEnv), tmp_path / "run")).read_text()
    assert "The game did not start" in page and "Reconstructions" in page


def test_last_chart_bin_averages_a_final_outlier():
    _, scores = compute_binned_means(np.arange(500.0), np.append(np.full(499, 10.0), 0))
    assert scores[-1] == 9


def test_tensorboard_log_contains_the_metrics(airstriker_run):
    events = EventAccumulator(str(airstriker_run.path / "tensorboard")).Reload()
    assert {"vision/kl", "memory/latent", "controller/return"} <= set(events.Tags()["scalars"])
    assert events.Scalars("evaluation/score")[0].value == airstriker_run.evaluation["mean"]
