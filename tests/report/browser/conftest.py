import shutil
from contextlib import ExitStack
from functools import cache

import pandas as pd
import pytest

from report.browser.chromium_driver import launch_chromium
from report.browser.firefox_driver import launch_firefox
from report.browser.page_driver import wait_until
from report.school import write_and_open_model

_LAUNCHERS = {"chromium": launch_chromium, "firefox": launch_firefox}
_EXECUTABLE_NAMES = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}
_SIMULATIONS = [
    "SELECT sum(passes) AS n FROM Student",
    "SELECT name, row_number() OVER (ORDER BY smart DESC, id) AS place FROM Student",
    "SELECT name FROM Student WHERE smart",
    "SELECT name FROM Student WHERE false",
]


@pytest.fixture(scope="package")
def get_driver(tmp_path_factory):
    """Return a function that gives the driver of an engine's only process, and skips the test if it is not on PATH."""
    with ExitStack() as stack:

        @cache
        def launch_engine(engine):
            if not (executable := next(filter(None, map(shutil.which, _EXECUTABLE_NAMES[engine])), None)):
                pytest.skip(f"{engine} is not installed")
            return stack.enter_context(_LAUNCHERS[engine](executable, tmp_path_factory.mktemp(engine)))

        yield launch_engine


@pytest.fixture(params=_LAUNCHERS)
def open_page(request, get_driver):
    """Return a function that opens a report from its file URL, in each engine. The test fails on any page error."""
    driver = get_driver(request.param)

    def open_report(path, width=1200, color_scheme="light", fragment=""):
        driver.load_url(path.as_uri() + fragment, width, color_scheme)
        wait_until(lambda: driver.count_elements("body[data-ready]"))
        return driver

    yield open_report
    assert not driver.pop_errors()


@pytest.fixture(scope="package")
def school_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("school")
    lines = [(f"plan {index}", "Exam", 3, "passed", bool(index)) for index in range(8)]
    scenarios = pd.DataFrame([*lines, ("plan 0", "Student", 3, "passes", 1)], dtype=object)
    scenarios.columns = ["scenario", "class", "key", "attribute", "value"]
    write_and_open_model(directory).report(
        directory / "r.html", whatif=scenarios, target="Student.smart", simulate=_SIMULATIONS, worlds=500
    )
    return directory / "r.html"
