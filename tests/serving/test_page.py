"""The chat page, in a real browser that can reach nothing but loopback."""

import re
import shutil

import pytest
import requests
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from tests.support import wait_until

pytestmark = pytest.mark.slow


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __getitem__(self, id_):
        return self.browser.find_element("id", id_)

    def open(self, bot):
        self.browser.get(bot.url)
        wait_until(lambda: self["run"].text == bot.name or self["status"].text)

    def press(self, *keys):
        """To whatever has the focus."""
        ActionChains(self.browser).send_keys(*keys).perform()

    def tab_to(self, id_, backwards=False):
        for _ in range(5):
            keys = ActionChains(self.browser)
            (keys.key_down(Keys.SHIFT) if backwards else keys).send_keys(Keys.TAB)
            keys.key_up(Keys.SHIFT).perform()
            if self.browser.switch_to.active_element == self[id_]:
                return
        raise AssertionError(f"Tab does not lead to {id_}")

    def all(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def settled(self):
        wait_until(self["send"].is_displayed)
        return self.all(".text")


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("the chat page is tested with the packages chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        browser = webdriver.Chrome(options, webdriver.ChromeService(driver))
    with browser:
        yield browser


@pytest.fixture
def page(browser):
    browser.switch_to.new_window("tab")
    yield Page(browser)
    browser.close()
    browser.switch_to.window(browser.window_handles[0])


def test_a_conversation_by_keyboard_stays_text_and_outlasts_a_reload(page, parrot):
    page.open(parrot.start())
    assert page["about"].text.endswith("<i>my run, trained on <b>crackers")
    markup = "<img src=x onerror=\"document.title='ran'\"> &amp; é"
    page.press(markup, Keys.ENTER)
    assert page.settled() == [markup] * 2
    assert page.all("img, b, i") == [] and page.browser.title == parrot.name

    page.browser.refresh()
    assert page.settled() == [markup] * 2
    wait_until(lambda: page.browser.switch_to.active_element == page["prompt"])
    page["prompt"].send_keys("two", Keys.SHIFT, Keys.ENTER, Keys.NULL, "lines", Keys.ENTER)
    assert page.settled()[2:] == ["two\nlines"] * 2
    page.tab_to("retry")
    page.press(Keys.ENTER)
    assert page.settled()[2:] == ["two\nlines", "two\nlines (at 0.8)"]
    asked = [["user", markup], ["assistant", markup], ["user", "two\nlines"]]
    assert [question["messages"] for question in parrot.questions[1:]] == [asked] * 2

    page.tab_to("new", backwards=True)
    page.press(Keys.SPACE, "again", Keys.ENTER)
    assert page.settled() == ["again"] * 2
    assert parrot.questions[-1]["messages"] == [["user", "again"]]
    fetched = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert fetched and all(entry["name"].startswith(parrot.url) for entry in fetched)
    assert page.browser.get_log("browser") == []


@pytest.mark.parametrize("how", ["escape", "button", "reload"])
def test_a_reply_streams_and_can_be_stopped(page, parrot, how):
    page.open(parrot.start())
    page.press("slowly", Keys.ENTER)
    wait_until(lambda: "slowlyslowly" in page.all(".text")[-1])
    assert not page["retry"].is_enabled()
    stops = {"escape": lambda: page.press(Keys.ESCAPE), "button": page["stop"].click}
    stops.get(how, page.browser.refresh)()
    assert page.settled()[1].startswith("slowlyslowly")
    assert page.all(".note")[-1] == "Stopped."
    page["prompt"].send_keys("next", Keys.ENTER)
    assert page.settled()[2:] == ["next"] * 2 and parrot.slow_tokens < 2000


def test_it_says_when_the_server_is_gone_and_goes_on_when_it_is_back(page, parrot):
    page.open(parrot.start())
    parrot.stop()
    wait_until(lambda: "The server is gone" in page["status"].text)
    page.press("anyone?", Keys.ENTER)
    assert page.settled() == ["anyone?", ""] and page.all(".note")[1] == "The connection was lost."

    parrot.start(f"--port={parrot.port}", "--api_key=0123456789abcdef")
    wait_until(lambda: "needs its API key" in page["status"].text)
    page["key"].send_keys("wrong", Keys.ENTER)
    wait_until(lambda: "That key is wrong" in page["status"].text)
    page.press("0123456789abcdef", Keys.ENTER)
    wait_until(lambda: not page["status"].text)
    page["retry"].click()
    assert page.settled() == ["anyone?"] * 2


def test_where_users_cannot_be_identified_the_printed_link_has_a_key(page, parrot, monkeypatch):
    monkeypatch.setenv("PARROT_WITHOUT_SOCKET_TABLES", "1")
    link = re.search(r"http://\S+#key=\w+", parrot.start().log)[0]
    assert requests.get(f"{parrot.url}/v1/models", timeout=60).status_code == 401
    page.browser.get(link)
    page["prompt"].send_keys("hello", Keys.ENTER)
    assert page.settled() == ["hello"] * 2
    assert "key" not in page.browser.current_url


def test_it_fits_a_phone(page, parrot):
    screen = {"width": 320, "height": 568, "deviceScaleFactor": 2, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    page.open(parrot.start())
    page.browser.execute_script("arguments[0].value = 'w'.repeat(900)", page["prompt"])
    page["send"].click()
    assert page.settled() == ["w" * 900] * 2
    measure = "return arguments[0].getBoundingClientRect()"
    for id_ in ("new", "prompt", "send", "retry"):
        box = page.browser.execute_script(measure, page[id_])
        assert box["left"] >= 0 and box["right"] <= 320 and box["bottom"] <= 568, id_
        assert min(box["width"], box["height"]) >= 44, id_
    log = {name: page["log"].get_property(name) for name in ("scrollWidth", "scrollHeight")}
    assert log["scrollWidth"] <= 320
    shown = page["log"].get_property("scrollTop") + page["log"].get_property("clientHeight")
    assert shown == pytest.approx(log["scrollHeight"], abs=2)  # It has followed the reply.


def test_another_sites_page_cannot_use_it(page, parrot, shared):
    parrot.start()
    page.browser.get(f"{shared.url}/v1/models")  # Another origin, with no policy of its own.
    attempt = """
        const body = JSON.stringify({messages: [{role: "user", content: "hi"}]});
        return fetch(arguments[0], {method: "POST", mode: "no-cors", body}).then(r => r.type);
    """
    assert page.browser.execute_script(attempt, f"{parrot.url}/v1/chat/completions") == "opaque"
    assert parrot.questions == []
