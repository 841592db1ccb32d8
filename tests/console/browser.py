"""Debian's Chromium, on pages that fail a test by any script error, broken policy or outside request."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.services import program

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
PATIENCE = 60_000  # milliseconds
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=PATIENCE)


@contextmanager
def chromium():
    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def visit(browser, root, **options):
    """A page with a profile of its own. Its `faults` should stay empty."""
    settings = {"base_url": root, "viewport": DESKTOP, "reduced_motion": "reduce"} | options
    with browser.new_context(**settings) as context:
        context.set_default_timeout(PATIENCE)
        page = context.new_page()
        page.faults = faults = []

        def logged(message):
            if message.type == "error" and not message.text.startswith("Failed to load resource"):
                faults.append(message.text)

        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", lambda sent: root in sent.url or faults.append(sent.url))
        yield page


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def go(page, name, tab=None):
    page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()
    expect(page).to_have_title(f"{name} · gpupool")
    if tab:
        link = page.get_by_role("navigation", name="Kinds").get_by_role("link", name=tab)
        link.click()
        expect(link).to_have_attribute("aria-current", "page")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).first.click()


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)
