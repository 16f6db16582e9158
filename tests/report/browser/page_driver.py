"""The operations that the tests perform on a report, over the few primitives that each engine's driver implements."""

import time
from abc import ABC, abstractmethod

_TIMEOUT_SECONDS = 30
_LOCATE_SCRIPT = """([selector, text, index]) => {
    const target = [...document.querySelectorAll(selector)].filter(each => each.textContent.includes(text)).at(index);
    target.scrollIntoView({block: "center"});
    const {x, y, width, height} = target.getBoundingClientRect();
    return [Math.round(x + width / 2), Math.round(y + height / 2)];
}"""
_SET_VALUE_SCRIPT = """([selector, text]) => {
    const field = document.querySelector(selector);
    field.value = field.options ? [...field.options].find(option => option.text === text).value : text;
    for (const type of ["input", "change"]) field.dispatchEvent(new Event(type));
}"""


def wait_until(get_value):
    """Poll `get_value` until it returns a truthy value, and return that."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"the condition did not hold within {_TIMEOUT_SECONDS} seconds"
        time.sleep(0.02)
    return value


class PageDriver(ABC):
    """The only page of a browser process. Pointer and keyboard input goes through the browser, as a user's does."""

    @abstractmethod
    def load_url(self, url, width, color_scheme): ...

    @abstractmethod
    def evaluate_function(self, function, argument=None):
        """Return the result of the JavaScript `function` for `argument`."""

    @abstractmethod
    def send_pointer(self, action, x, y):
        """Perform `action` (hover, click or tap) at the viewport coordinates `x` and `y`."""

    @abstractmethod
    def press_paste(self): ...

    @abstractmethod
    def capture_download(self, start_download):
        """Call `start_download`, and return the bytes of the downloaded file."""

    @abstractmethod
    def pop_errors(self):
        """Return and clear the errors that the page has caused."""

    def map_elements(self, selector, expression):
        """Return the JavaScript `expression`, which reads `element`, for each match of `selector`."""
        function = f"selector => [...document.querySelectorAll(selector)].map(element => {expression})"
        return self.evaluate_function(function, selector)

    def get_texts(self, selector):
        return self.map_elements(selector, "element.textContent")

    def get_text(self, selector):
        return self.get_texts(selector)[0]

    def count_elements(self, selector):
        return len(self.map_elements(selector, "1"))

    def get_boxes(self, selector):
        return self.map_elements(selector, "element.getBoundingClientRect().toJSON()")

    def get_fragment(self):
        return self.evaluate_function("() => location.hash")

    def set_value(self, selector, text):
        """Enter `text` in an input, or choose the option with that text in a select."""
        self.evaluate_function(_SET_VALUE_SCRIPT, [selector, text])

    def point_at(self, action, selector, text="", index=0, y_offset=0):
        """Perform `action` at `y_offset` below the center of match `index` of `selector` among those with `text`."""
        x, y = self.evaluate_function(_LOCATE_SCRIPT, [selector, text, index])
        self.send_pointer(action, x, y + y_offset)

    def click_element(self, selector, text=""):
        self.point_at("click", selector, text)
