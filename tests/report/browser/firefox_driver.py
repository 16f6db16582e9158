"""Firefox, driven by Marionette. Playwright cannot open a page in Firefox ESR, or tap in any unpatched Firefox."""

from contextlib import contextmanager

from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from report.browser.page_driver import PageDriver, wait_until

_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "dom.w3c_touch_events.enabled": 1,
    "dom.ipc.processPrelaunch.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "ui.useOverlayScrollbars": 1,
}
# A window has a minimum width, so the page's own frame is resized.
_EMULATION_SCRIPT = """
const [width, colorScheme] = arguments;
Object.assign(gBrowser.selectedBrowser.style, {minWidth: `${width}px`, maxWidth: `${width}px`});
gBrowser.selectedBrowser.getBoundingClientRect();
Services.prefs.setIntPref("layout.css.prefers-color-scheme.content-override", colorScheme === "dark" ? 0 : 1);
"""
_POP_ERRORS_SCRIPT = """
const errors = Services.console.getMessageArray().filter(message =>
    message instanceof Ci.nsIScriptError && message.sourceName.startsWith("file:")
    && message.flags === message.errorFlag);
Services.console.reset();
return errors.map(error => error.errorMessage);
"""


@contextmanager
def launch_firefox(executable, directory):
    """Start Firefox, with its log and downloads in `directory`."""
    preferences = _PREFERENCES | {"browser.download.dir": str(directory)}
    log_path = str(directory / "gecko.log")
    client = Marionette(bin=executable, port=0, headless=True, prefs=preferences, gecko_log=log_path)
    try:
        client.start_session()
        client.set_window_rect(width=1300, height=900)
        yield FirefoxDriver(client, directory)
    finally:
        client.cleanup()


class FirefoxDriver(PageDriver):
    """Counts uncaught exceptions and violations of the content security policy as errors."""

    def __init__(self, client, download_directory):
        self._client, self._download_directory = client, download_directory

    def _run_privileged_script(self, script, *arguments):
        with self._client.using_context("chrome"):
            return self._client.execute_script(script, arguments)

    def load_url(self, url, width, color_scheme):
        self._client.navigate("about:blank")
        self._run_privileged_script(_EMULATION_SCRIPT, width, color_scheme)
        self._client.navigate(url)

    def evaluate_function(self, function, argument=None):
        return self._client.execute_script(f"return ({function})(arguments[0]);", [argument], sandbox=None)

    def send_pointer(self, action, x, y):
        pointer_type = "touch" if action == "tap" else "mouse"
        sequence = self._client.actions.sequence("pointer", pointer_type, {"pointerType": pointer_type})
        sequence.pointer_move(x, y, duration=0)
        (sequence if action == "hover" else sequence.pointer_down().pointer_up()).perform()

    def press_paste(self):
        modifier = Keys.META if self._client.session_capabilities["platformName"] == "mac" else Keys.CONTROL
        keyboard = self._client.actions.sequence("key", "keyboard")
        keyboard.key_down(modifier).key_down("v").key_up("v").key_up(modifier).perform()

    def capture_download(self, start_download):
        start_download()
        # Firefox creates an empty file, and replaces it when the download is complete.
        (path,) = wait_until(lambda: [path for path in self._download_directory.glob("*.csv") if path.stat().st_size])
        content = path.read_bytes()
        path.unlink()
        return content

    def pop_errors(self):
        return self._run_privileged_script(_POP_ERRORS_SCRIPT)
