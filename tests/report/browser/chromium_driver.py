"""Chromium, driven by Playwright."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from report.browser.page_driver import PageDriver

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@contextmanager
def launch_chromium(executable, _directory):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        yield ChromiumDriver(browser.new_context(offline=True, has_touch=True).new_page())


class ChromiumDriver(PageDriver):
    """Counts any console message, dialog or request for another URL as an error."""

    def __init__(self, page):
        self._page, self._url, self._errors = page, None, []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: self._errors.append(payload))
        page.on("request", lambda request: request.url == self._url or self._errors.append(request))

    def load_url(self, url, width, color_scheme):
        self._page.goto("about:blank")
        self._page.set_viewport_size({"width": width, "height": 800})
        self._page.emulate_media(color_scheme=color_scheme)
        self._url = url.partition("#")[0]
        self._page.goto(url)

    def evaluate_function(self, function, argument=None):
        return self._page.evaluate(function, argument)

    def send_pointer(self, action, x, y):
        page = self._page
        {"hover": page.mouse.move, "click": page.mouse.click, "tap": page.touchscreen.tap}[action](x, y)

    def press_paste(self):
        self._page.keyboard.press("ControlOrMeta+v")

    def capture_download(self, start_download):
        with self._page.expect_download() as download:
            start_download()
        return download.value.path().read_bytes()

    def pop_errors(self):
        errors, self._errors = self._errors, []
        return errors
