"""Headless Chromium, for any test of a page. Import the fixtures `browser` and `visit`."""

import os
import shutil

import pytest

LAPTOP, PHONE = 1280, 390
# Without these, Chromium itself calls out to the network.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


# Not for the session: Playwright's event loop would be left running under other tests.
@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("There is no chromium on PATH. On Debian, run: apt-get install chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """Open a file, and check that it fits, logs nothing, asks nothing and fetches nothing."""
    context = browser.new_context(offline=True)
    events = []

    def open_page(path, width=LAPTOP):
        page, address = context.new_page(), path.absolute().as_uri()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == address or events.append(request.url))
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not events
        return page

    yield open_page
    context.close()
    assert not events
