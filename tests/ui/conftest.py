import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest


@contextmanager
def serving(folder, *arguments):
    """A real `stepwell ui`, with its address as `url`."""
    command = [sys.executable, "-m", "stepwell", "ui", *arguments]
    environment = {**os.environ, "STEPWELL_RUNTIME_DIR": folder}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().split()[1]
            yield process
        finally:
            process.kill()


@pytest.fixture
def server():
    with serving(os.environ["STEPWELL_RUNTIME_DIR"]) as process:
        yield process


@pytest.fixture
def serve():
    return lambda *arguments: serving(os.environ["STEPWELL_RUNTIME_DIR"], *arguments)


@pytest.fixture(scope="module")
def idle_server():
    """One that sees no run."""
    with tempfile.TemporaryDirectory() as folder, serving(folder) as process:
        yield process


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on PATH, as from: apt-get install chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A page that must raise nothing, break no rule of its policy, and ask no other host for anything."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []
