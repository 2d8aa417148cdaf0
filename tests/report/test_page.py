import json
import re
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait
from sklearn.metrics import average_precision_score, roc_auc_score

import ftu
from ftu.cli.modelling import print_scores_and_write_report
from ftu.data.resampling import resize_array
from ftu.evaluation.out_of_fold import score_run
from ftu.postprocessing.curves import count_levels
from ftu.report import pictures
from ftu.report.findings import PixelCurves, ReportData
from ftu.report.page import _add_line_breaks
from tests.helpers import build_tiny_config

MARKUP = "<img src=x onerror=\"document.title='run'\">$_$"
PHONE, DESKTOP = 390, 1200


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    quiet = ["disable-background-networking", "disable-component-update", "disable-sync"]
    for flag in ["headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", *quiet]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def test_roc_area_and_average_precision_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.random((40, 50)) < 0.2
    probabilities = (rng.integers(150, size=truth.shape) + 100 * truth + 0.5) / 250
    curves = PixelCurves.from_counts(np.array(count_levels(probabilities, truth)))
    pixels = truth.ravel(), probabilities.ravel()
    assert curves.roc_area == pytest.approx(roc_auc_score(*pixels))
    assert curves.average_precision == pytest.approx(average_precision_score(*pixels))


class Page:
    def __init__(self, browser, runs, path, width):
        ftu.write_report(runs, path)
        self.browser, self.width = browser, width
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get(path.as_uri())

    def evaluate_script(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def map_elements(self, selector, expression):
        return self.evaluate_script(
            f"[...document.querySelectorAll('{selector}')].map(x => {expression})"
        )

    def get_texts(self, selector):
        return [" ".join(text.split()) for text in self.map_elements(selector, "x.innerText")]

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def check_is_usable(self):
        assert self.evaluate_script("document.documentElement.scrollWidth") <= self.width
        assert all(self.map_elements("h1, h2, h3", "x.scrollWidth <= x.clientWidth"))
        scale = "x.ownerSVGElement.getScreenCTM().a"
        assert min(self.map_elements("svg text", f"{scale} * parseFloat(x.style.fontSize)")) > 10
        assert all(self.map_elements("svg", "x.parentElement.ariaLabel.length > 20"))
        assert min(self.map_elements("img", "x.naturalWidth")) > 0
        assert all(self.map_elements("nav a", "document.querySelector(x.hash) !== null"))
        self.evaluate_script("scrollTo(0, 1e6)")
        assert (
            self.evaluate_script("document.querySelector('nav').getBoundingClientRect().top") == 0
        )
        assert self.evaluate_script("performance.getEntriesByType('resource')") == []
        assert self.browser.get_log("browser") == []


@pytest.mark.slow
def test_the_report_works_at_phone_width_and_by_keyboard(run, tmp_path, browser):
    page, summary = Page(browser, run, tmp_path / "report.html", PHONE), ftu.open_run(run).summary()
    page.check_is_usable()
    assert page.get_texts(".headlines b")[0] == f"{summary['dice']:.3f}"
    assert "115 lung" in page.get_texts("#scores")[0]
    used = [float(text) for text in page.get_texts("#threshold-values td:nth-child(3)")]
    assert used == [
        summary["thresholds"][view][organ]
        for organ in summary["organs"]
        for view in ("hpa", "hubmap")
    ]
    assert set(page.get_texts("#threshold-values td:last-child")) <= {"none", "lower", "upper"}
    assert page.get_texts("#learning figcaption") == [
        "Validation Dice",
        "Training loss",
        "Learning rate",
    ]
    assert "All from" in page.map_elements("#learning [role=img]", "x.ariaLabel")[0]

    assert page.get_texts("#images th[aria-sort]") == ["Dice"]
    for order in (range(1, 16), range(15, 0, -1)):
        page.find("#images th button").send_keys(Keys.ENTER)
        assert page.get_texts("#images td:first-child") == list(map(str, order))
    page.find("#images td button").send_keys(Keys.ENTER)
    assert page.get_texts("dialog h2") == ["Slide 15, spleen"]
    assert [text.partition(",")[0] for text in page.get_texts("dialog figcaption")] == [
        "Plain",
        "Simulated HuBMAP",
    ]
    assert min(page.map_elements("dialog img", "x.clientWidth")) > 0.88 * PHONE
    browser.switch_to.active_element.send_keys(Keys.ESCAPE)
    assert page.evaluate_script(
        "[document.querySelector('dialog').open, document.activeElement.innerText]"
    ) == [
        False,
        "15",
    ]
    opened = "(x.click(), document.querySelectorAll('dialog img').length)"
    assert sorted(page.map_elements("#images tbody tr", opened)) == [6] * 13 + [9] * 2


@pytest.mark.slow
def test_the_dialog_and_the_printed_page_behave_as_expected(run, tmp_path, browser):
    page = Page(browser, run, tmp_path / "report.html", DESKTOP)

    def open_dialog():
        page.evaluate_script("document.querySelector('#audit .card').click()")
        assert page.evaluate_script("document.querySelector('dialog').scrollTop") == 0

    def wait_until_closed():
        WebDriverWait(browser, 10).until(
            lambda _: page.evaluate_script(
                "!document.querySelector('dialog').open && !history.state"
            )
        )

    open_dialog()
    assert page.get_texts("dialog figcaption")[-1].startswith("Probability")
    assert page.evaluate_script("getComputedStyle(document.documentElement).overflow") == "hidden"
    assert page.evaluate_script("(dialog.scrollTop = 300, dialog.scrollTop)") == 300
    browser.back()
    wait_until_closed()
    assert browser.current_url.endswith("report.html")
    open_dialog()
    actions = ActionBuilder(browser)
    actions.pointer_action.move_to_location(5, 300).click()
    actions.perform()
    wait_until_closed()

    assert all(page.map_elements(".scroll", "x.scrollHeight <= x.clientHeight"))
    page = Page(browser, run, tmp_path / "report.html", 718)  # A4, less its margins
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    table_edges = page.map_elements("table", "x.getBoundingClientRect().right")
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    assert max(table_edges) <= 718


def test_a_costly_bound_is_reported_with_its_override(writable_run, capsys):
    run = ftu.open_run(writable_run)
    # With a high floor, only thresholds above the upper bound separate the units.
    for slide_id, label in run.results.read_labels("simulated").items():
        if label.organ == "spleen":
            values = resize_array(label.draw_mask() * np.float32(0.2) + 0.75, (64, 64))
            run.results.save_probabilities(slide_id, "simulated", values.astype(np.float16))
    score_run(run)
    print_scores_and_write_report(run)
    for text in (capsys.readouterr().err, run.layout.report_file.read_text()):
        assert re.search(
            r"upper bound holds hubmap\.spleen .* --threshold hubmap\.spleen=0\.8", text
        )


def test_a_recipe_name_never_breaks_inside_a_number():
    assert _add_line_breaks("train.lr=0.001<") == "train.<wbr>lr=<wbr>0.001&lt;"


@pytest.mark.slow
def test_a_comparison_shows_external_and_leaderboard_scores(writable_run, data, tmp_path, browser):
    other = ftu.train(build_tiny_config(), data, tmp_path / MARKUP, folds=0)
    entry = {"ref": 1, "kernel": "k", "message": MARKUP, "only": "", "runs": [{"run": "run"}]}
    (writable_run / "leaderboard.json").write_text(
        json.dumps([entry | {"public": 0.7654, "private": None}])
    )
    dice = [
        ftu.evaluate(directory, data, data / "solution.csv").dice.mean()
        for directory in (other, writable_run)
    ]
    for width in (DESKTOP, PHONE):
        page = Page(browser, [other, writable_run], tmp_path / "report.html", width)
        page.check_is_usable()
    assert page.get_texts("h1") == [f"{MARKUP} · run"]
    assert page.get_texts("#runs td:nth-child(2)") == [
        f"{ftu.open_run(directory).summary()['dice']:.3f}" for directory in (other, writable_run)
    ]
    assert page.get_texts("#scores h2") == [f"Scores of {MARKUP}"]
    verdict_edges = page.map_elements(
        "#differences-1 td:nth-child(3)", "x.getBoundingClientRect().right"
    )
    assert max(verdict_edges) <= PHONE
    rows = page.get_texts("#recipes tr")
    assert "train.steps 4 150" in rows
    assert f"Dice, outside: {data.name} {dice[0]:.3f} {dice[1]:.3f}" in rows
    assert rows[5].endswith("0.765")
    assert set(page.get_texts("#differences-1 td:nth-child(3)")) == {"too few to tell"}
    assert page.get_texts("#leaderboard td")[:4] == [MARKUP, "run", "", "0.765"]
    assert f"{dice[0]:.3f}" in page.get_texts("#outside-scores tr.all")[0]
    assert "nothing to tune on" in page.get_texts("#thresholds p")[0]
    assert all(
        MARKUP in label and "run from" in label
        for label in page.map_elements("#learning [role=img]", "x.ariaLabel")
    )


@pytest.mark.slow
def test_the_report_renders_a_blend_and_an_adapted_run(
    run, data, two_organ_data, tmp_path, browser
):
    page = Page(browser, ftu.blend([run, run], tmp_path / "blend"), tmp_path / "a.html", PHONE)
    page.check_is_usable()
    assert page.get_texts("#blend-weights td:nth-child(2)") == ["0.50", "0.50"]

    settings = ["adapt.steps=2", "adapt.pixel_size=8"]
    adapted = ftu.adapt(run, data, tmp_path / "adapted", targets=two_organ_data, set=settings)
    (adapted.directory / "check.csv").write_text("id,organ,fold,before,after\n1,lung,0,0.25,0.5\n")
    page = Page(browser, adapted, tmp_path / "b.html", PHONE)
    page.check_is_usable()
    assert page.get_texts("#check tr.all") == ["All 1 0.250 0.500 +0.250"]
    assert "The teachers are" in page.get_texts("#adaptation")[0]
    assert "fold" not in page.get_texts("#learning")[0]
    agreements = [float(text.split()[-1]) for text in page.get_texts("#targets .card")]
    assert (len(agreements), agreements) == (6, sorted(agreements))
    page.find("#targets .card").send_keys(Keys.SPACE)
    assert "before and after" in page.get_texts("dialog figcaption")[0]


def test_pictures_are_downscaled_to_the_size_limit(run, monkeypatch):
    monkeypatch.setattr(pictures, "_TOTAL_BYTES", 200_000)
    views = pictures.render_slide_panels(ReportData.from_run(ftu.open_run(run)))
    assert (
        100_000
        < sum(
            len(row) for run_views in views.values() for view in run_views for row in view.values()
        )
        < 200_000
    )
