"""The page at `/`, in headless Chromium."""

import contextlib
import os
import shutil

import fastapi
import numpy as np
import pytest
from support.servers import hosting, npy, serving
from support.udfs import emit, eventually, relay

import dflowc as df

pytestmark = pytest.mark.heavy
MARKUP = "<img src=x onerror=alert(1)>\"'&#?"


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    switches = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for switch in [*switches.split(), "no-proxy-server", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{switch}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    # With the driver's path given, Selenium looks for none to download.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def find(browser, selector):
    eventually(lambda: browser.find_elements("css selector", selector))
    return browser.find_element("css selector", selector)


def ask(browser, text=None):
    """Gives the status and the result that the page shows."""
    if text is not None:
        find(browser, "textarea").clear()
        find(browser, "textarea").send_keys(text)
    find(browser, "section button").click()
    eventually(lambda: find(browser, ".status").text)
    return find(browser, ".status").text.split()[0], find(browser, ".result").text


@contextlib.contextmanager
def showing(browser, server, path="/"):
    with server as client:
        browser.get_log("browser")
        browser.get(str(client.base_url.join(path)))
        yield client
        browser.get("about:blank")


def test_names_and_results_stay_text_and_the_figures_are_live(browser, tmp_path):
    graph = df.graph(lambda x: relay.options(name=MARKUP)(x))
    with showing(browser, serving({MARKUP: graph})) as client:
        assert find(browser, "h2").text == MARKUP
        eventually(lambda: find(browser, ".picture").get_property("naturalWidth") > 0)
        assert ask(browser, '"<b>bold</b>"') == ("200", '"<b>bold</b>"')
        (tmp_path / "x.npy").write_bytes(npy(np.arange(2)))
        find(browser, "input[type=file]").send_keys(str(tmp_path / "x.npy"))
        assert ask(browser) == ("200", "[0,1]")
        eventually(lambda: find(browser, ".nodes").text.splitlines()[-1].startswith(f"{MARKUP} 2 0"))
        assert find(browser, ".health").text == "ready" and find(browser, ".explain").text
        assert len(browser.find_elements("css selector", "img, b")) == 1 and browser.get_log("browser") == []
        loaded = browser.execute_script(
            "return performance.getEntriesByType('resource').map(each => each.name)"
        )
        assert loaded and all(each.startswith(str(client.base_url)) for each in loaded)
        status, result = ask(browser, "{")
        assert status == "400" and "io.parse" in result


def test_mounted_and_with_a_key_it_asks_for_that_and_shows_items(browser, monkeypatch):
    monkeypatch.setenv("DFLOWC_API_KEY", "sésame")
    with df.serving.app({"items": df.graph(lambda x: emit(x))}) as app:
        (outer := fastapi.FastAPI()).mount("/models", app)
        with showing(browser, hosting(outer), "/models"):
            eventually(find(browser, "#key").is_displayed)
            assert "items" not in find(browser, "body").text
            find(browser, "#key").send_keys("wrong\n")
            eventually(lambda: find(browser, "#notice").text == "the API key is wrong")
            find(browser, "#key").clear()
            find(browser, "#key").send_keys("sésame\n")
            assert ask(browser, "[1, 2]") == ("200", "1\n2")
