"""Chromium and Firefox through WebDriver, used with a mouse or with the keyboard alone."""

import shutil
from base64 import b64encode
from contextlib import contextmanager, suppress

from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests.support import ROOT, require, require_program, wait_until

DESKTOP_WIDTH, PHONE_WIDTH = 1280, 360
MAX_KEY_SEQUENCES = 5
# Returns the first visible control whose name starts with arguments[0], or for null has no name.
FIND_CONTROL = """
return [...document.querySelectorAll("a[href], button, input, select, summary, textarea")]
  .find((control) => {
    const label = control.labels?.[0] ?? (control.matches("a, button, summary") ? control : null);
    const name = (control.ariaLabel ?? label?.textContent ?? "").trim();
    const isMatch = arguments[0] === null ? !name : name.startsWith(arguments[0]);
    return isMatch && control.checkVisibility();
  });
"""
DROP_FILE = """
const dataTransfer = new DataTransfer();
dataTransfer.items.add(new File([Uint8Array.fromBase64(arguments[1])], arguments[0]));
document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
"""
# Estimates the presses of Tab that reach arguments[0]. Negative if it precedes the focus.
COUNT_TAB_STOPS = """
const [target] = arguments, start = document.activeElement;
if (target === start) return 0;
// With no focused element, the sequence can start anywhere, as at a link's fragment.
if (start === document.body) return 1;
const precedes = (a, b) => Boolean(a.compareDocumentPosition(b) & Node.DOCUMENT_POSITION_FOLLOWING);
const [first, last, sign] = precedes(start, target) ? [start, target, 1] : [target, start, -1];
const stops = [...document.querySelectorAll("*")].filter((element) => {
  return element.tabIndex >= 0 && element.checkVisibility() && precedes(first, element)
    && precedes(element, last) && !element.matches("[type=radio]:not(:checked)");
});
return sign * (stops.length + 1);
"""


@contextmanager
def launch_browser(name, download_directory):
    """The drivers' paths are explicit, so that Selenium never tries to download one."""
    if name == "chromium":
        options = webdriver.ChromeOptions()
        options.binary_location = require_program("chromium")
        options.arguments.extend(["--headless", "--no-sandbox", "--disable-dev-shm-usage"])
        preferences = {"download.default_directory": str(download_directory)}
        options.add_experimental_option("prefs", preferences)
        driver_class = webdriver.Chrome
        service = webdriver.ChromeService(require_program("chromedriver"))
    else:
        options = webdriver.FirefoxOptions()
        options.binary_location = require_program("firefox-esr")
        options.add_argument("-headless")
        options.set_preference("browser.download.folderList", 2)
        options.set_preference("browser.download.dir", str(download_directory))
        # The download panel would take the keyboard focus.
        options.set_preference("browser.download.alwaysOpenPanel", False)
        driver_class = webdriver.Firefox
        path = shutil.which("geckodriver") or shutil.which(
            "geckodriver", path=ROOT / ".servers/bin"
        )
        service = webdriver.FirefoxService(require(path, "geckodriver"))
    options.enable_bidi = True
    with driver_class(options=options, service=service) as driver:
        driver.download_directory, driver.script_errors = download_directory, []
        driver.script.add_javascript_error_handler(driver.script_errors.append)
        yield driver


class MouseUser:
    """Finds controls by the start of their accessible names."""

    def __init__(self, driver, base_url, width):
        self.driver, self.base_url, self.width = driver, str(base_url).rstrip("/"), width

    def open_path(self, path):
        self.driver.browsing_context.set_viewport(
            context=self.driver.current_window_handle,
            viewport={"width": self.width, "height": 800},
        )
        self.driver.get(self.base_url + path)

    def wait_until(self, predicate):
        """Elements become stale when the page changes, so a WebDriver error means "not yet"."""

        def evaluate_predicate():
            assert not self.driver.script_errors
            with suppress(WebDriverException):
                return predicate()

        try:
            return wait_until(evaluate_predicate)
        except AssertionError as error:
            error.add_note(self.get_text("body"))
            raise

    def get_text(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector).text

    def wait_for_text(self, selector, text):
        self.wait_until(lambda: text in self.get_text(selector))

    def find_control(self, name):
        return self.wait_until(lambda: self.driver.execute_script(FIND_CONTROL, name))

    def find_unnamed_control(self):
        return self.driver.execute_script(FIND_CONTROL, None)

    def take_download(self, pattern):
        """Wait for a downloaded file, delete it and return its content."""
        directory = self.driver.download_directory

        def find_complete_file():
            paths = [path for path in directory.glob(pattern) if path.stat().st_size]
            return None if any(directory.glob("*.part")) else paths

        [path] = self.wait_until(find_complete_file)
        content = path.read_bytes()
        path.unlink()
        return content

    def press(self, name, count=1):
        control = self.find_control(name)
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", control)
        actions = ActionChains(self.driver, duration=0)
        # Otherwise two presses in quick succession would count as a double click.
        actions.reset_actions()
        (actions.double_click if count == 2 else actions.click)(control).perform()

    def fill(self, name, text):
        control = self.find_control(name)
        control.clear()
        control.send_keys(text)

    def select(self, name, option_text):
        control = self.find_control(name)
        Select(control).options[self.find_option_index(control, option_text)].click()

    def find_option_index(self, control, option_text):
        script = "return [...arguments[0].options].map((option) => option.text)"
        return self.driver.execute_script(script, control).index(option_text)

    def choose_files(self, name, *paths):
        self.find_control(name).send_keys("\n".join(map(str, paths)))

    def drop_file(self, name, content):
        """WebDriver cannot drag from the desktop, so the page gets a synthetic event."""
        self.driver.execute_script(DROP_FILE, name, b64encode(content).decode())


class KeyboardUser(MouseUser):
    """Reaches every control with Tab or the arrow keys."""

    def press(self, name, count=1):
        control = self.find_control(name)
        if control.get_attribute("type") == "radio":
            group = self.driver.find_elements(By.NAME, control.get_attribute("name"))
            self._tab_to(selected := next(radio for radio in group if radio.is_selected()))
            self._send_keys(
                Keys.DOWN * ((group.index(control) - group.index(selected)) % len(group))
            )
            return
        self._tab_to(control)
        self._send_keys((Keys.SPACE if control.tag_name == "input" else Keys.ENTER) * count)

    def fill(self, name, text):
        self._tab_to(control := self.find_control(name))
        self._send_keys(Keys.END + Keys.BACKSPACE * len(control.get_property("value")) + text)

    def select(self, name, option_text):
        self._tab_to(control := self.find_control(name))
        self._send_keys(Keys.HOME + Keys.DOWN * self.find_option_index(control, option_text))

    def choose_files(self, name, *paths):
        """WebDriver cannot use the system's file dialog, so it only has to be reachable."""
        self._tab_to(self.find_control(name))
        super().choose_files(name, *paths)

    def _tab_to(self, control):
        """Keys are sent in sequences, since a request for each would be slow."""
        for _ in range(MAX_KEY_SEQUENCES):
            if not (count := self.driver.execute_script(COUNT_TAB_STOPS, control)):
                return
            self._send_keys(Keys.TAB * abs(count), Keys.SHIFT if count < 0 else None)
        raise AssertionError(f"Tab did not reach {control.get_attribute('outerHTML')}")

    def _send_keys(self, keys, modifier=None):
        actions = ActionChains(self.driver, duration=0)
        if modifier:
            actions.key_down(modifier).send_keys(keys).key_up(modifier).perform()
        else:
            actions.send_keys(keys).perform()
