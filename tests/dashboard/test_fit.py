"""The Fit page."""

import csv
import json
import subprocess
import sys

import numpy as np
import openpyxl
import pytest
from playwright.sync_api import expect

from support.browser import assert_fits_a_phone, fail_once, lines, row

TABLE = """Run of 3 May

Zeit (s);Höhe;Art
1;2,1;<b>a</b>
2;3,9;<b>a</b>
3;6,2;<b>a</b>
1;1,1;=1+1
2;1,9;=1+1
3;;=1+1
"""


@pytest.fixture(autouse=True)
def _open(page, url):
    page.goto(f"{url}/#/fit")
    expect(page.get_by_text("14 rows")).to_be_visible()


def choose(page, file):
    page.locator("input[type=file]").set_input_files(file)
    expect(page.get_by_text(f"{file.name}:")).to_be_visible()


def fit(page, model=None, button="Fit"):
    if model:
        page.get_by_label("Model").fill(model)
    page.get_by_role("button", name=button, exact=True).click()


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("button", name=name).click()
    text = started.value.path().read_text("utf-8-sig")
    return list(csv.reader(text.splitlines())) if name.endswith(".csv") else text


def run_calls(page, folder):
    """Run the calls that the page shows, and return curl's reply and what Python prints."""
    shell, python = page.locator("pre").all_text_contents()
    reply = subprocess.check_output(["sh", "-c", shell], cwd=folder)
    return json.loads(reply), subprocess.check_output([sys.executable, "-c", python], cwd=folder, text=True)


def test_the_example_runs_by_keyboard_and_draws_the_curve_its_band_and_the_residuals(page):
    page.get_by_label("Model").press("Control+Enter")
    expect(page.locator(".badge.done")).to_have_text("converged")
    lower, upper, curve, points = lines(page)[:4]
    report = json.loads(download(page, "report.json"))
    a, k = report["parameters"]["a"], report["parameters"]["k"][0]
    assert curve["y"] == pytest.approx(a * np.exp(-k * np.array(curve["x"])))
    assert (np.array(lower["y"]) < curve["y"]).all()
    assert (np.array(upper["y"]) > curve["y"]).all()
    assert lines(page, 1)[0]["y"] == pytest.approx(points["y"] - a * np.exp(-k * np.array(points["x"])))
    assert len(download(page, "residuals.csv")) == 15
    assert download(page, "plot.svg").startswith("<svg")
    assert_fits_a_phone(page)
    page.get_by_label("Model").fill("signal ~ a")
    expect(page.get_by_text("has changed since this result")).to_be_visible()


def test_a_file_as_people_save_it_is_fitted_and_the_shown_calls_give_the_same(page, tmp_path):
    (file := tmp_path / "Ada's run.csv").write_bytes(TABLE.encode("cp1252"))
    choose(page, file)
    expect(row(page, "2", "3,9", "<b>a</b>")).to_be_visible()
    page.get_by_label("Model").fill("Höhe ~ slope[Art] * ")
    page.get_by_role("button", name="`Zeit (s)`").click()
    fit(page)
    expect(page.get_by_role("row", name="slope[<b>a</b>] 2.0357")).to_be_visible()
    expect(page.get_by_text("1 of 6 rows was left out")).to_be_visible()
    expect(page.locator(".badge.done")).to_have_count(0)
    expect(page.locator(".legendtext").first).to_have_text("<b>a</b>")
    estimates = download(page, "estimates.csv")
    assert [cells[0] for cells in download(page, "residuals.csv")] == ["row", *"12345"]
    assert download(page, "curve.csv")[-1][0] == "'=1+1"
    reply, printed = run_calls(page, tmp_path)
    assert reply["parameters"]["slope"] == [float(cells[1]) for cells in estimates[1:]]
    assert "2.0357" in printed


def test_a_workbook_is_dropped_and_its_sheet_chosen(page, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes about the runs"])
    for name, slope in (("May", 2), ("June", 5)):
        sheet = workbook.create_sheet(name)
        for cells in (["x", "y"], [1, slope + 0.01], [1, slope - 0.01]):
            sheet.append(cells)
    workbook.save(file := tmp_path / "runs.xlsx")
    page.evaluate(
        """(bytes) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "runs.xlsx"));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
        }""",
        list(file.read_bytes()),
    )
    expect(row(page, "1", "2.01")).to_be_visible()
    page.get_by_label("Sheet").select_option("June")
    expect(row(page, "1", "5.01")).to_be_visible()
    for view in ("Sessions", "Fit"):
        page.get_by_role("navigation").get_by_role("link", name=view).click()
    fit(page, "y ~ a * x")
    expect(page.get_by_role("row", name="a 5.00")).to_be_visible()
    expect(page.get_by_text("2 rows of runs.xlsx, sheet June")).to_be_visible()
    page.reload()
    fit(page)
    expect(page.get_by_text("Choose the file again")).to_have_count(2)


def test_each_response_has_its_plots_and_a_control_at_zero_stays_on_a_logarithmic_axis(page, tmp_path):
    doses = [0, 0.01, 0.1, 1, 10, 100]
    rows = (f"{x},{k},{x / (1 + x) + k % 2 / 50},{5000 - 9 * k**2}\n" for k, x in enumerate(doses))
    (file := tmp_path / "doses.csv").write_text("dose,time,od,sugar\n" + "".join(rows))
    choose(page, file)
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("Column to plot along").fill("dose")
    fit(page, "od ~ normal(a * dose / (k + dose), 0.02); sugar ~ normal(b + c * time^2, 9)")
    assert lines(page, 0)[3]["x"] == pytest.approx([0.001, *doses[1:]])
    assert lines(page, 2)[3]["y"][0] == 5000
    expect(page.locator(".plot .xtick").first).to_have_text("0")


def test_an_exact_fit_has_no_fixed_parameter(page, tmp_path):
    (file := tmp_path / "line.csv").write_text("x,y\n0,0\n1,2\n2,4\n")
    choose(page, file)
    fit(page, "y ~ a * x")
    expect(row(page, "a", "2", "0")).to_be_visible()


def test_a_posterior_has_its_band_its_draws_and_calls_that_repeat_it(page, tmp_path):
    fit(page, button="Sample the posterior")
    expect(page.get_by_text("95% credible band")).to_be_visible()
    header, *draws = download(page, "draws.csv")
    assert (header[:4], len(draws)) == (["chain", "draw", "a", "k[control]"], 4000)
    a = np.array(draws, float)[:, 2]
    lower, upper, curve = (line["y"][0] for line in lines(page)[:3])
    assert [lower, upper, curve] == pytest.approx([*np.quantile(a, [0.025, 0.975]), a.mean()])
    assert [len(chain["x"]) for chain in lines(page, 2)] == [1000] * 4
    reply, printed = run_calls(page, tmp_path)
    assert reply["summary"]["a"]["mean"] == pytest.approx(a.mean(), rel=1e-12)
    assert f"with seed {reply['seed']}" in printed


def test_options_reach_the_fit(page):
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("Fixed values").fill("c = 0,5")
    fit(page, "signal ~ a * exp(-k * time) + c")
    expect(page.get_by_text("A decimal number takes a point")).to_be_visible()
    page.get_by_label("Fixed values").fill("c = 0.5")
    page.get_by_label("Bounds").fill("0 < a <= 7")
    page.get_by_label("Further options").fill('{"level": 0.9}')
    page.reload()
    fit(page)
    expect(row(page, "c", "0.5", "fixed")).to_be_visible()
    expect(page.get_by_role("columnheader", name="90% low")).to_be_visible()
    assert json.loads(download(page, "report.json"))["parameters"]["a"] == pytest.approx(7)


def test_failures_are_explained_and_can_be_tried_again(page, tmp_path):
    fit(page, "signl ~ a * time")
    expect(page.get_by_text("did you mean 'signal'")).to_be_visible()
    fail_once(page, "**/v1/fit", "POST")
    fit(page, "signal ~ a * time")
    expect(page.get_by_text("The server answered 502")).to_be_visible()
    fit(page)
    expect(page.locator(".badge.done")).to_be_visible()
    (file := tmp_path / "letter.txt").write_text("Dear Ada,\nno numbers here\n")
    choose(page, file)
    expect(page.get_by_text("no table with numbers was found")).to_be_visible()
