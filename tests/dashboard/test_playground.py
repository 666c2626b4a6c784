"""The playground."""

import math

import pytest
from playwright.sync_api import expect

from support.browser import assert_fits_a_phone, fail_once, lines


@pytest.fixture
def enter(page, url):
    def open_with(formula):
        page.goto(f"{url}/#/playground?f=")
        page.get_by_label("Formula").fill(formula)

    return open_with


def y_range(page):
    lines(page)
    return page.evaluate("document.querySelector('.plot').layout.yaxis.range")


def test_derivatives_are_exact_and_the_state_survives_a_reload(page, enter):
    enter("gain * sin(x)")
    page.get_by_role("slider", name="gain").fill("2")
    page.get_by_label("To", exact=True).fill("8")
    page.wait_for_url("**to=8&p.gain=2")
    page.reload()
    value, slope, bend = lines(page)
    assert value["x"][-1] == 8
    assert value["y"] == pytest.approx([2 * math.sin(x) for x in value["x"]])
    assert slope["y"] == pytest.approx([2 * math.cos(x) for x in value["x"]])
    assert bend["y"] == pytest.approx([-y for y in value["y"]])
    page.get_by_role("button", name="gelu(x)").click()
    page.wait_for_url("**f=gelu*")
    assert_fits_a_phone(page)


@pytest.mark.parametrize(
    ("formula", "function"),
    [
        ("sin(π*x)", lambda x: math.sin(math.pi * x)),
        ("y = x^2", lambda x: x * x),
        ("f(x) = 1e-1*e^x", lambda x: math.exp(x) / 10),
    ],
)
def test_a_formula_may_be_written_as_on_paper(page, enter, formula, function):
    enter(formula)
    value = lines(page)[0]
    assert value["y"] == pytest.approx(list(map(function, value["x"])), abs=1e-12)
    expect(page.get_by_role("slider")).to_have_count(0)


@pytest.mark.parametrize("formula", ["sigmoid(10*x)", "sigmoid(300*x)", "exp(3*x)", "floor(x) * x", "exp(-400*x^2)"])
def test_a_curve_without_a_pole_is_shown_whole(page, enter, formula):
    enter(formula)
    low, high = y_range(page)
    assert all(low <= y <= high for line in lines(page) for y in line["y"])


@pytest.mark.parametrize("formula", ["tan(x)", "1/x", "log(x)"])
def test_a_pole_is_cut_off_and_named(page, enter, formula):
    enter(formula)
    expect(page.get_by_text("Cut off near a pole")).to_be_visible()
    assert max(map(abs, y_range(page))) < 500


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("sinx", "Did you mean sin(x) for sinx?"),
        ("ax + b", "Did you mean a * x for ax?"),
        ("2x", "Write 2 * x, not 2x."),
        ("sinn(x)", "did you mean 'sin"),
        ("sin x", "Write sin(x), with brackets."),
        ("sin(2πx)", "Write 2 * π * x, not 2πx."),
        ("sin(t)", "does not use x"),
        ("x +", "at column 4"),
        ("stack(x, x)", "no single, finite number"),
    ],
)
def test_a_mistake_is_explained_in_the_users_terms(page, enter, formula, message):
    enter(formula)
    expect(page.locator("main .problem").first).to_contain_text(message)
    expect(page.locator("main")).not_to_contain_text("'f.")


def test_a_call_that_fails_is_made_again(page, enter):
    fail_once(page, "**/evaluate", "POST")
    enter("x")
    expect(page.get_by_text("The server answered 502. Trying again.")).to_be_visible()
    assert set(lines(page)[1]["y"]) == {1}
