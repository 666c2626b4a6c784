import shutil
import uuid

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def page(browser):
    """Yield a page, and then check that it raised no error and fetched nothing from another host."""
    with browser.new_context() as context:
        page = context.new_page()
        errors, fetched = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: fetched.append(request.url))
        yield page
    assert errors == []
    assert [url for url in fetched if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))] == []


@pytest.fixture
def visit(page, api, url):
    """Yield a function that opens a session, and shows its page. The session is deleted after the test."""
    session_id = uuid.uuid4().hex

    def open_and_show(nodes, optimizer=None, **options):
        session = api.session(nodes, optimizer, id=session_id, **options)
        page.goto(f"{url}/#/sessions/{session_id}")
        return session

    yield open_and_show
    api.at(session_id).send("DELETE")
