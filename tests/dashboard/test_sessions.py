"""The first page: its welcome, its list of sessions, and the key."""

import os
import subprocess

from playwright.sync_api import expect

from support.browser import assert_fits_a_phone, row
from support.graphs import CLIMB, COUNTER, node
from support.server import serving


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_an_empty_server_explains_itself_with_calls_that_work_with_a_key(page):
    with serving(api_keys="ada:open-sesame") as api:
        page.goto(api.url)
        enter_key(page, "wrong")
        expect(page.get_by_text("not one of this server's")).to_be_visible()
        enter_key(page, "open-sesame")
        expect(page.get_by_text("A session keeps a graph")).to_be_visible()
        assert_fits_a_phone(page)
        script, environment = page.locator("pre").text_content(), os.environ | {"GRADWIRE_API_KEY": "open-sesame"}
        assert "open-sesame" not in script
        assert subprocess.check_output(["sh", "-c", script], env=environment).endswith(b'{"w":[2.0,4.0]}}')
        expect(page.get_by_role("link", name="first")).to_be_visible()
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()


def test_the_example_session_opens_and_each_view_has_its_title(page):
    with serving() as api:
        page.goto(api.url)
        page.get_by_role("button", name="Open this session").click()
        expect(page).to_have_title("first · gradwire")
        for name in ("Fit", "Playground", "API", "Sessions"):
            page.get_by_role("navigation").get_by_role("link", name=name).click()
            expect(page).to_have_title(f"{name} · gradwire")


def test_another_key_shows_its_own_session_of_the_same_id(page):
    with serving(api_keys="ada:first-key,bob:second-key") as api:
        for key, name in (("first-key", "hers"), ("second-key", "his")):
            nodes = [node(name, "parameter", value=1)]
            api("POST", "/v1/sessions", {"Authorization": f"Bearer {key}"}, id="s", nodes=nodes)
        page.goto(f"{api.url}/#/sessions/s")
        enter_key(page, "first-key")
        expect(row(page, "hers", "[]", "1")).to_be_visible()
        page.evaluate("sessionStorage.setItem('gradwire.key', 'revoked')")
        enter_key(page, "second-key")
        expect(row(page, "his", "[]", "1")).to_be_visible()
        expect(page.get_by_text("another session took this id")).to_be_visible()
        expect(page.locator("main")).not_to_contain_text("hers")


def test_one_of_many_sessions_is_found(page):
    with serving() as api:
        for k in range(300):
            api.session([], id=f"run-{k:03}")
        page.goto(f"{api.url}/#/sessions?after=zzz")
        expect(page.get_by_text("251–300 of 300")).to_be_visible()  # noqa: RUF001
        page.get_by_role("button", name="Previous").focus()
        for first in (200, 150):
            page.keyboard.press("Enter")
            expect(page.get_by_role("link", name=f"run-{first}")).to_be_visible()
        page.get_by_label("Search sessions").fill("N-27")
        expect(page.locator("tbody tr")).to_have_count(10)
        page.get_by_role("link", name="run-271").click()
        expect(page).to_have_title("run-271 · gradwire")
        page.go_back()
        expect(page.locator("tbody tr")).to_have_count(10)
        page.get_by_label("Search sessions").fill("walk")
        expect(page.get_by_text("No session's id contains")).to_be_visible()


def test_the_focus_stays_on_its_session_while_the_list_changes(page):
    with serving() as api:
        api.session(COUNTER, CLIMB, id="b")("POST", "/jobs", kind="train", loss="loss", steps=10**12)
        page.goto(api.url)
        page.get_by_role("link", name="b", exact=True).focus()
        api.session([], id="a")
        expect(page.locator("tbody tr")).to_have_count(2)
        expect(page.locator("tbody")).not_to_have_text(page.locator("tbody").text_content())
        expect(page.get_by_role("link", name="b", exact=True)).to_be_focused()
