"""The page of one session."""

import itertools
import math
import re

import pytest
from playwright.sync_api import expect

from support.browser import assert_fits_a_phone, fail_once, lines, row
from support.graphs import CLIMB, COUNTER, formulas, node
from support.server import eventually

FOREVER = {"kind": "train", "loss": "loss", "steps": 10**12}
LINE = [
    node("m", "parameter", value=2459000),
    node("w", "parameter", value=[1, 2]),
    node("t", "input", value=[-1, 0, 1]),
    node("y", "input", value=[2459122.403, 2459123.406, 2459124.403]),
    *formulas(r="m + w[0] * t - y", twins="m + (w[0] + w[1]) * t - y", bowl="sum((w - 3)^2)", total="sum(w)"),
    *formulas(lp="-bowl / 2", valley="100 * (w[1] - w[0]^3)^2 + (5 - w[0])^2"),
]


def run(session, **job):
    return session("POST", "/jobs?wait=60", **job)


def test_a_job_is_watched_and_cancelled_even_if_the_first_try_is_refused(page, visit):
    session = visit([*COUNTER, node("x", "input", shape=["batch", 3])], CLIMB)
    expect(page.locator(".graph svg")).to_contain_text("float64[batch, 3]")
    job = session("POST", "/jobs", **FOREVER)["id"]
    page.wait_for_function(f"() => document.querySelector('.plot').data[0].x.at(-1) > {lines(page)[0]['x'][-1]}")
    fail_once(page, f"**/jobs/{job}", "DELETE")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("The job was not cancelled: The server answered 502")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".badge.cancelled")).to_be_visible()
    steps = session("GET", f"/jobs/{job}")["result"]["steps"]
    page.wait_for_function(f"() => document.querySelector('.plot').data[0].x.at(-1) === {steps}")
    session("PATCH", "/tensors", tensors={"w": 1.25})
    expect(row(page, "w", "[]", "1.25")).to_be_visible()


def test_estimates_have_their_errors_and_the_digits_that_those_justify(page, visit):
    session = visit(LINE)
    run(session, kind="least_squares", residuals="r", bounds={"w": [[-9, 2], [9, 2]]})
    expect(page.locator(".badge.done")).to_have_text("converged")
    expect(row(page, "m", "2459123.40400", "0.00141")).to_be_visible()
    expect(row(page, "w[0]", "1.00000", "0.00173")).to_be_visible()
    expect(row(page, "w[1]", "2", "fixed")).to_be_visible()
    expect(row(page, "m", "[]", "2459123.404")).to_be_visible()
    expect(page.get_by_text("has changed since")).to_have_count(0)
    session("PATCH", "/tensors", tensors={"m": 0})
    expect(page.get_by_text("The session has changed since this job")).to_be_visible()
    assert_fits_a_phone(page)


@pytest.mark.parametrize(
    ("job", "badge", "text"),
    [
        ({"kind": "least_squares", "residuals": "twins"}, "undetermined", "cannot be told apart"),
        ({"kind": "minimize", "loss": "valley", "max_iterations": 1}, "not converged", "only the best that were"),
        ({"kind": "sample", "log_density": "lp", "draws": 10}, "not converged", "R-hat"),
    ],
)
def test_a_doubtful_result_is_never_green(page, visit, job, badge, text):
    run(visit(LINE), **job)
    expect(page.locator(".card .badge").first).to_have_text(badge)
    expect(page.locator(".card").first).to_contain_text(text)
    expect(page.locator(".badge.done")).to_have_count(0)


def test_earlier_jobs_of_every_kind_can_be_read(page, visit):
    session = visit(LINE)
    run(session, kind="minimize", loss="bowl", constraints={"total": [None, 2]})
    mean = run(session, kind="sample", log_density="lp", seed=1)["result"]["summary"]["w"]["mean"][1]
    expect(page.get_by_role("row", name=re.compile(rf"w\[1\] {str(mean)[:3]}"))).to_be_visible()
    page.get_by_label("Job").select_option(index=1)
    expect(row(page, "total", "4")).to_be_visible()


def test_early_stopping_shows_the_best_step_and_the_metrics(page, visit):
    nodes = [*COUNTER, node("x", "input", shape=["batch"], value=[0] * 4)]
    session = visit([*nodes, *formulas(total="loss + mean(x)", miss="(w - 3)^2")], CLIMB)
    settings = {"validation": 0.5, "metrics": ["miss"], "early_stopping": {"metric": "miss", "patience": 2}}
    run(session, kind="train", loss="total", steps=50, **settings)
    expect(page.get_by_text("Best at step 3: validation loss -3, miss 0.")).to_be_visible()
    expect(page.get_by_text("Stopped early at step 5")).to_be_visible()
    page.wait_for_function("() => document.querySelectorAll('.plot')[1]?.data?.length === 3")
    assert [line["y"] for line in lines(page, 1)] == [[9, 4, 1, 0, 1], [4, 1, 0, 1, 4], [0]]


def test_the_axis_of_a_loss_that_falls_by_forty_decades_is_readable(page, visit):
    session = visit([node("w", "parameter", value=1), *formulas(loss="w^2")], {"kind": "sgd", "lr": 0.45})
    run(session, kind="train", loss="loss", steps=21)
    expect(page.locator(".badge.done")).to_be_visible()
    eventually(lambda: len(lines(page)[0]["y"]) == 21, "the whole curve")
    boxes = sorted((box["y"], box["height"]) for box in (x.bounding_box() for x in page.locator(".ytick text").all()))
    assert len(boxes) >= 4
    assert all(top + height <= below for (top, height), (below, _) in itertools.pairwise(boxes))


def test_training_that_diverges_is_not_green(page, visit):
    session = visit([node("w", "parameter", value=1), *formulas(loss="w^2")], {"kind": "sgd", "lr": 1.5})
    run(session, kind="train", loss="loss", steps=3)
    expect(page.get_by_text("The loss rose from 1 to 16")).to_be_visible()
    expect(page.locator(".badge.done")).to_have_count(0)


def test_the_badge_has_the_scheduled_rate(page, visit):
    session = visit(COUNTER, {"kind": "sgd", "lr": 1, "schedule": {"kind": "exponential", "gamma": 0.5}})
    run(session, kind="train", loss="loss", steps=3)
    expect(page.get_by_text("sgd, lr 0.125, scheduled")).to_be_visible()


def test_a_session_that_is_made_again_replaces_all_that_was_shown(page, visit, api):
    session = visit(LINE)
    run(session, kind="least_squares", residuals="r")
    expect(page.get_by_role("columnheader", name="Estimate")).to_be_visible()
    name = session("GET")["id"]
    expect(page).to_have_title(f"{name} · gradwire")
    # The page never sees the session missing, and the new one comes to the same version.
    page.route("**/v1/**", lambda route: route.abort())
    session("DELETE")
    again = api.session([node("other", "parameter", value=5)], id=name)
    for value in (6, 7):
        again("PATCH", "/tensors", tensors={"other": value})
    page.unroute("**/v1/**")
    expect(page.get_by_text("another session took this id")).to_be_visible()
    expect(row(page, "other", "[]", "7")).to_be_visible()
    expect(page.locator(".graph svg")).to_contain_text("other")
    expect(page.get_by_text("has run no job")).to_be_visible()
    session("DELETE")
    expect(page.get_by_text("This session has been deleted")).to_be_visible()
    expect(page.locator(".card")).to_have_count(0)


def test_a_formula_that_is_replaced_is_drawn_again(page, visit):
    session = visit(LINE)
    expect(page.locator(".graph svg")).to_contain_text("sum(w)")
    session("PUT", "/nodes", nodes=formulas(total="max(w)"))
    expect(page.locator(".graph svg")).to_contain_text("max(w)")


def test_an_open_page_lets_a_session_expire(page, visit):
    visit(COUNTER, ttl=4)
    expect(row(page, "w", "[]", "0")).to_be_visible()
    expect(page.get_by_text("This session has been deleted")).to_be_visible()


def test_focus_and_scroll_stay_while_a_job_runs(page, visit):
    name = "a_parameter_with_a_long_name"
    session = visit([node(name, "parameter", value=[0.123] * 4), *formulas(loss=f"-sum({name}) / 7")], CLIMB)
    session("POST", "/jobs", **FOREVER)
    assert_fits_a_phone(page)
    table = page.locator(".scroll", has_text="Values")
    table.focus()
    page.wait_for_function("() => (document.activeElement.scrollLeft = 40) === document.activeElement.scrollLeft")
    for _ in range(2):
        expect(table).not_to_have_text(table.text_content())
    expect(table).to_be_focused()
    assert table.evaluate("table => table.scrollLeft") == 40


def test_any_node_of_a_large_graph_is_found_and_drawn_by_keyboard(page, visit):
    nodes = [node("h0", "input", shape=[])]
    for k in range(750):
        nodes += [node(f"w{k}", "parameter", value=k), *formulas(**{f"h{k + 1}": f"tanh(h{k} * w{k})"})]
    visit(nodes)
    expect(page.get_by_text("Around h750, one of 1,501 nodes")).to_be_visible()
    page.get_by_label("Search nodes").fill("W699")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".graph svg")).to_contain_text("tanh(h699 * w699)")
    page.locator(".graph .node", has_text="tanh(h701").click()
    page.reload()
    expect(page.get_by_text("Around h702")).to_be_visible()
    page.get_by_role("button", name="Next").first.click()
    expect(row(page, "w39", "[]", "39")).to_be_visible()
    page.get_by_label("Search parameters").fill("749")
    expect(row(page, "w749", "[]", "749")).to_be_visible()


def test_long_names_in_other_scripts_fit_their_boxes_and_their_requests(page, visit):
    names = [f"{stem * math.ceil(150 / len(stem))}{k}" for k in range(60) for stem in ("重み", "ഊഞഘ")]
    visit([*(node(name, "parameter", value=1) for name in names), *formulas(y=f"{names[0]} + {names[1]}")])
    expect(row(page, names[19], "[]", "1")).to_be_visible()
    expect(page.locator(".graph .node")).to_have_count(3)
    for box in page.locator(".graph .node").all():
        width = box.locator("path").bounding_box()["width"]
        assert all(text.bounding_box()["width"] <= width for text in box.locator("text").all())
    assert_fits_a_phone(page)


@pytest.mark.parametrize("request_", ["graph?*svg*", "summaries*", "jobs?*", "jobs/*", "plotly.min.js"])
def test_a_request_that_fails_is_reported_and_made_again(page, visit, request_):
    fail_once(page, f"**/{request_}")
    page.add_init_script("""
        window.messages = [];
        const note = () => document.querySelectorAll(".problem").forEach((line) => messages.push(line.textContent));
        new MutationObserver(note).observe(document, { childList: true, subtree: true });
    """)
    run(visit(COUNTER, CLIMB), kind="train", loss="loss", steps=3)
    expect(row(page, "w", "[]", "3")).to_be_visible()
    expect(page.locator(".graph svg")).to_be_visible()
    eventually(lambda: lines(page)[0]["x"] == [1, 2, 3], "the curve")
    assert any(message.endswith("Trying again.") for message in page.evaluate("messages"))
    expect(page.locator("main .problem:visible")).to_have_count(0)


def test_what_users_write_stays_text(page, visit, url):
    visit([*(node(name, "input") for name in ("a", "img", "b")), *formulas(y="(a <img) & (img> b)")])
    expect(page.locator(".graph svg")).to_contain_text("(a <img) & (img> b)")
    for view in ("sessions/", "playground?f=", "sessions?search="):
        page.goto(f"{url}/#/{view}<img%20src=x>")
        expect(page.locator("main")).to_contain_text("img")
        assert page.locator("main img").count() == 0
