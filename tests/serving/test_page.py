"""The chat page, in a real browser that can reach nothing but loopback."""

import re
import shutil
import signal

import pytest
import requests
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from tests.support import wait_until

pytestmark = pytest.mark.slow

KEY = "0123456789abcdef"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __getitem__(self, id_):
        return self.browser.find_element("id", id_)

    def open(self, bot):
        self.browser.get(bot.url)
        wait_until(lambda: self.focus in ("prompt", "key"))

    @property
    def focus(self):
        return self.browser.execute_script("return document.activeElement.id")

    def paste(self, text):
        self.browser.execute_cdp_cmd("Input.insertText", {"text": text})

    def say(self, text):
        self.paste(text)
        self.press(Keys.ENTER)
        return self.settled()

    def reload(self):
        self.browser.refresh()
        wait_until(lambda: self.focus)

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

    page.press("two")
    page.reload()
    assert page.settled() == [markup] * 2
    page["prompt"].send_keys(Keys.SHIFT, Keys.ENTER, Keys.NULL, "lines", Keys.ENTER)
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
    wait_until(lambda: parrot.slow_tokens > 20)  # An earlier click would be half a double click.
    stops = {"escape": lambda: page.press(Keys.ESCAPE), "button": page["stop"].click}
    stops.get(how, page.reload)()
    assert page.settled()[1].startswith("slowlyslowly")
    assert page.all(".note")[-1] == "Stopped."
    page["prompt"].send_keys("next", Keys.ENTER)
    assert page.settled()[2:] == ["next"] * 2 and parrot.slow_tokens < 2000


def test_it_says_when_the_server_is_gone_and_goes_on_when_it_is_back(page, parrot):
    page.open(parrot.start())
    parrot.stop()
    wait_until(lambda: "The server is gone" in page["status"].text)
    page.press("anyone?", Keys.ENTER)
    assert page.settled() == ["anyone?", ""]
    assert page.all(".failed .note") == ["Error: The connection was lost."]

    parrot.start(f"--port={parrot.port}", f"--api_key={KEY}")
    wait_until(lambda: "needs its API key" in page["status"].text)
    page.press(KEY, Keys.ENTER)
    wait_until(lambda: not page["status"].text)
    page["retry"].click()
    assert page.settled() == ["anyone?"] * 2


def test_where_users_cannot_be_identified_the_printed_link_has_a_key(page, parrot, monkeypatch):
    monkeypatch.setenv("PARROT_WITHOUT_SOCKET_TABLES", "1")
    link = re.search(r"http://\S+#key=\w+", parrot.start().log)[0]
    assert requests.get(f"{parrot.url}/v1/models", timeout=60).status_code == 401
    page.browser.get(link)
    wait_until(lambda: page.focus == "prompt")
    page.press("hello", Keys.ENTER)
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
    assert page["prompt"].rect["width"] > 280
    assert page["about"].get_property("scrollWidth") <= page["about"].get_property("clientWidth")
    log = {name: page["log"].get_property(name) for name in ("scrollWidth", "scrollHeight")}
    assert log["scrollWidth"] <= 320
    height = page["log"].get_property("clientHeight")
    page.paste("a line\n" * 6)
    below = "const l = arguments[0]; return l.scrollHeight - l.scrollTop - l.clientHeight"
    wait_until(lambda: page.browser.execute_script(below, page["log"]) < 2)
    assert page["log"].get_property("clientHeight") < height - 100


def test_another_sites_page_can_use_it_only_if_it_is_named(page, parrot, shared):
    parrot.start()
    page.browser.get(f"{shared.url}/v1/models")  # Another origin, with no policy of its own.
    attempt = """
        const body = JSON.stringify({messages: [{role: "user", content: "hi"}]});
        return fetch(arguments[0], {method: "POST", mode: "no-cors", body}).then(r => r.type);
    """
    assert page.browser.execute_script(attempt, f"{parrot.url}/v1/chat/completions") == "opaque"
    assert parrot.questions == []

    parrot.stop()
    parrot.start(f"--allow_origin={shared.url}", f"--api_key={KEY}")
    attempt = """
        const body = JSON.stringify({messages: [{role: "user", content: "hi"}]});
        const headers = {Authorization: `Bearer ${arguments[1]}`};
        return fetch(arguments[0], {method: "POST", headers, body}).then(r => r.json());
    """
    reply = page.browser.execute_script(attempt, f"{parrot.url}/v1/chat/completions", KEY)
    assert reply["choices"][0]["message"]["content"] == "hi"


@pytest.mark.parametrize(("length", "cause"), [(50_000, "20,000"), (300_000, "256,000 bytes")])
def test_a_refused_message_returns_to_the_box_and_costs_no_history(page, shared, length, cause):
    page.open(shared)
    page.say("first")
    long = "long " * (length // 5) + "end"
    assert page.say(long) == ["first"] * 2
    assert cause in page["problem"].text and page["prompt"].get_property("value") == long
    page["prompt"].send_keys(Keys.CONTROL, "a")
    assert page.say("Hi")[2:] == ["Hi"] * 2 and not page["problem"].text
    assert [text for _, text in shared.questions[-1]["messages"]] == ["first", "first", "Hi"]
    assert page.all(".omitted:not([hidden])") == []


def test_a_long_chat_says_which_turns_the_bot_no_longer_sees(page, parrot, monkeypatch):
    def first_seen():
        return [text[:5] for text in page.all(".omitted:not([hidden]) + .user .text")]

    monkeypatch.setenv("PARROT_HISTORY", "4")
    page.open(parrot.start())
    for text in ("one", "two", "three"):
        page.say(text)
    assert first_seen() == []
    page.say("four")
    assert first_seen() == ["two"] and parrot.questions[-1]["messages"][0] == ["user", "two"]
    page.reload()
    assert first_seen() == ["two"]
    page.say("large" * 3999)  # It fits the context only with no earlier turn.
    assert first_seen() == ["large"] and len(parrot.questions[-1]["messages"]) == 1
    assert page.say("short")[-1] == "short" and first_seen() == ["short"]


def test_a_locked_page_takes_only_a_key_and_keeps_only_the_right_one(page, parrot):
    page.open(parrot.start(f"--api_key={KEY}"))
    assert page.focus == "key" and not page["prompt"].is_displayed()
    mistakes = {"abc": "too short", f"Bearer {KEY}": "spaces", f"“{KEY}”": "ASCII"}
    for key, problem in (mistakes | {KEY[::-1]: "wrong"}).items():
        page.paste(key)
        page.press(Keys.ENTER, Keys.ESCAPE)
        wait_until(lambda problem=problem: problem in page["problem"].text)
        assert page.browser.execute_script("return sessionStorage.getItem('key')") is None
    page.press(f" {KEY} ", Keys.ENTER)
    wait_until(lambda: page.focus == "prompt")
    page.reload()
    assert page.say("hello") == ["hello"] * 2 and len(parrot.questions) == 1


def test_a_retry_that_is_stopped_or_fails_keeps_the_earlier_reply(page, shared):
    page.open(shared)
    before = page.say("when retried: slowly")
    for interrupt in (lambda: page.press(Keys.ESCAPE), page.reload):
        page["retry"].click()
        wait_until(lambda: page.all(".text")[-1].startswith("slowly"))
        interrupt()
        assert page.settled() == before and page.all(".note") == [""]
    before = page.say("when retried: fail")
    page["retry"].click()
    assert page.settled() == before and "The model failed" in page["problem"].text


def test_a_double_click_on_send_does_not_stop_and_the_focus_is_never_lost(page, shared):
    page.open(shared)
    page.press("slowly")
    ActionChains(page.browser).double_click(page["send"]).perform()
    wait_until(lambda: "slowly" * 4 in page.all(".text")[-1])
    page.tab_to("stop")
    page.press(Keys.ENTER)
    page.settled()
    assert page.focus == "prompt"


def test_a_connection_that_goes_silent_fails_the_reply(page, parrot):
    page.open(parrot.start())
    page.press("slowly", Keys.ENTER)
    wait_until(lambda: "slowly" in page.all(".text")[-1])
    parrot.process.send_signal(signal.SIGSTOP)
    page.settled()
    assert "connection was lost" in page.all(".failed .note")[0] and not page.all(".pending")
    parrot.process.send_signal(signal.SIGCONT)
    assert page.say("next")[2:] == ["next"] * 2


def test_each_line_keeps_its_indentation_and_has_its_own_direction(page, shared):
    page.open(shared)
    directions = {
        "    if x:": "ltr",
        "Python هي لغة برمجة.": "rtl",
        "استخدم pip install tensorflow الآن!": "rtl",
        "ثبت pip install -r requirements.txt": "rtl",
        "He said مرحبا بكم جميعا": "ltr",
    }
    text = "\n".join(directions)
    assert page.say(f"\n{text}\n") == [text] * 2
    lines = page.browser.find_elements("css selector", ".assistant .text div")
    assert [line.value_of_css_property("direction") for line in lines] == [*directions.values()]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_colors_meet_wcag_aa(page, shared, scheme):
    def luminance(name):
        script = "return getComputedStyle(document.body).getPropertyValue(arguments[0])"
        digits = page.browser.execute_script(script, f"--{name}")[1:]
        channels = [byte / 255 for byte in bytes.fromhex(digits)]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    def contrast(*names):
        dark, light = sorted(map(luminance, names))
        return (light + 0.05) / (dark + 0.05)

    feature = {"name": "prefers-color-scheme", "value": scheme}
    page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
    page.open(shared)
    texts = [(ink, paper) for ink in ("ink", "faint", "alarm") for paper in ("paper", "bot")]
    assert min(contrast(*pair) for pair in [*texts, ("on-accent", "accent")]) >= 4.5
    assert min(contrast(control, "paper") for control in ("outline", "accent")) >= 3
