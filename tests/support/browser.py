"""Fixtures and helpers that drive the console in Chromium."""

import subprocess

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.environment import program

FLAGS = [
    "--headless",
    "--no-sandbox",
    "--remote-debugging-port=0",
    "--hide-scrollbars",
    "--no-first-run",
    "--no-startup-window",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    """The address of the session's one browser. Each test connects to it from an event loop of its own."""
    command = [program("chromium"), *FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stderr if "DevTools listening" in line)
            process.stderr.close()  # unread, the pipe would fill and stop the browser
            yield address
        finally:
            process.terminate()


@pytest.fixture
async def browse(site, chromium):
    """Opens the console in a fresh profile. A script's error, a blocked style or an outside request fails."""
    problems = []

    async def open_page(address="/console", provider=None, credential=None, **options):
        page = await (await browser.new_context(base_url=site.url, **options)).new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        if provider:  # its page asks for a style sheet on the internet
            await page.route(lambda url: not url.startswith((site.url, provider)), lambda sent: sent.abort())
        else:
            page.on("request", lambda sent: sent.url.startswith(site.url) or problems.append(sent.url))
        await page.goto(address)
        if credential:
            await sign_in(page, credential)
        return page

    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
        yield open_page
        await browser.close()  # closes this test's profiles, and disconnects
    assert problems == []


async def sign_in(page, credential):
    await page.get_by_label("Admin token or tenant key").fill(credential)
    await page.get_by_role("button", name="Sign in").click()
    await expect(page.get_by_role("navigation", name="Sections")).to_be_visible()


async def follow(page, name):
    await page.get_by_role("link", name=name, exact=True).click()
