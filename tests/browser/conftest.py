import json
import shutil
from contextlib import suppress

import pytest
import requests
from playwright.sync_api import Error, expect, sync_playwright

from playground.runtime import paths
from tests.browser.editor_page import EditorPage, build_page, find_chromium

expect.set_options(timeout=20_000)
# Replaces Math.random, the source of the page's seeds, with a deterministic generator.
SEED_SCRIPT = "{ let x = 1; Math.random = () => (x = (x * 48271) % 2147483647) / 2 ** 31; }"
# Tests use fixed settings, so that they do not depend on the page's defaults.
SETTINGS = {"weights": {"austen": 0.7, "shakespeare": 0.3}, "temp": 0.7, "n": 100}
SETTINGS_SCRIPT = f"""if (location.protocol === "http:") {{
    localStorage["playground-settings"] ??= '{json.dumps({"version": 1, "values": SETTINGS})}';
}}"""


@pytest.fixture(scope="session", autouse=True)
def page_bundle():
    build_page()


# Playwright keeps an event loop running in this thread, which other tests must not inherit.
@pytest.fixture(scope="package")
def playwright():
    with sync_playwright() as instance:
        yield instance


@pytest.fixture(scope="package")
def browser(playwright):
    # Full Chromium builds a browser window for each context, which doubles a test's CPU time.
    executable = shutil.which("chromium-headless-shell") or find_chromium(playwright)
    return playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def sent():
    """The websocket messages that the page has sent."""
    return []


@pytest.fixture
def received():
    """The websocket messages that the page has received."""
    return []


@pytest.fixture
def allowed_console_errors():
    """Substrings of expected console messages, such as failed reconnection attempts."""
    # After a 412, the page merges and saves again. A restarting server responds with 503.
    return ["ERR_CONNECTION_", "status of 412", "status of 503"]


@pytest.fixture
def documents_directory(private_directories):
    """The documents directory that all test servers share, deleted before each test."""
    shutil.rmtree(paths.get_documents_directory(), ignore_errors=True)
    return paths.get_documents_directory()


@pytest.fixture
def open_editor(browser, server, sent, received, allowed_console_errors, documents_directory):
    """Open tabs in numbered browser profiles, and fail the test on any console message."""
    contexts, console_errors = [], []

    def record_console_message(message):
        description = f"{message.text} {message.location['url']}"
        if not any(text in description for text in allowed_console_errors):
            console_errors.append(description)

    def record_frames(socket):
        socket.on("framesent", lambda frame: sent.append(json.loads(frame)))
        socket.on("framereceived", lambda frame: received.append(json.loads(frame)))

    def open_tab(
        url=server.url, script="", wait=True, is_new_user=False, is_owner=True, profile=0, **options
    ):
        if profile == len(contexts):
            options = {"viewport": {"width": 1360, "height": 860}, **options}
            if browser.browser_type.name == "chromium":
                options["permissions"] = ["clipboard-read", "clipboard-write"]
            contexts.append(browser.new_context(**options))
        page = contexts[profile].new_page()
        page.on("console", record_console_message)
        page.on("pageerror", console_errors.append)
        page.on("websocket", record_frames)
        page.add_init_script(SEED_SCRIPT + ("" if is_new_user else SETTINGS_SCRIPT) + script)
        return EditorPage(page, f"{url}/#token={server.token}" if is_owner else url, wait)

    yield open_tab
    for context in contexts:
        for page in context.pages:
            # A closing page saves with `keepalive`, which Firefox may send during the next test.
            with suppress(Error):
                page.evaluate("() => { window.fetch = () => new Promise(() => {}); }")
        context.close()
    # A listing queues behind any save in progress, which must not reach the next test's directory.
    requests.get(f"{server.url}/documents", headers=server.owner_headers).raise_for_status()
    assert console_errors == []
    # Every sampling request must have a seed, or the test would be nondeterministic.
    sampling_requests = [
        request for request in sent if request["command"] in ("generate", "infill", "rewrite")
    ]
    assert [
        request
        for request in sampling_requests
        if "seed" not in request and request.get("temp") != 0
    ] == []


@pytest.fixture
def editor(open_editor):
    return open_editor()
