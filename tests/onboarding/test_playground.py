"""The playground and the API reference, in real Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from support.adapters import upload

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PROMPT = 'It\'s <b>late</b>, $(true) "and"'

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    assert CHROMIUM, "CI needs chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, server):
    """Fails its test on a script's error, a breach of the page's policy or a request to another host."""
    trouble = []
    with browser.new_context(base_url=server.url, permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or trouble.append(request.url))
        yield page
    assert trouble == []


def enter(page, path="/"):
    page.goto(path)
    page.get_by_label("API or admin key").fill("admin-key")
    page.keyboard.press("Tab")


def panel(page, name="Base model"):
    return page.get_by_role("region", name=name, exact=True)


def generate(page, **fields):
    page.get_by_label("Prompt").fill(PROMPT)
    for label, value in ({"Seed": "5", "Max tokens": "12"} | fields).items():
        page.get_by_label(label).fill(value)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("button", name="Generate")).to_be_visible()


def answer(server, **changes):
    return server.generate(prompt=PROMPT, **{"seed": 5, "max_tokens": 12, "temperature": 0.8, "top_p": 0.95} | changes)


def shown(panel):
    return panel.locator(".token").all_text_contents()


def drop(page, *paths):
    """Drags files or a folder in from outside the browser, as a user does."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 400, "data": data})


def test_the_base_and_an_adapter_stream_side_by_side(page, server, tiny):
    version = upload(server.http, "bard", tiny.first).json()["version"]
    enter(page)
    expect(panel(page, "bard")).to_be_visible()
    generate(page)
    base, bard = panel(page), panel(page, "bard")
    assert (
        "".join(shown(base)) == answer(server)["text"] != answer(server, adapter="bard")["text"] == "".join(shown(bard))
    )
    assert base.bounding_box()["y"] == bard.bounding_box()["y"]
    assert base.locator(".echo").text_content() == PROMPT
    expect(bard.get_by_role("heading")).to_contain_text(version)
    expect(bard.locator("dd")).to_have_text([re.compile(r"\d\.\d|–"), re.compile(r"\d+ ms"), "12", "5"])  # noqa: RUF001


def test_a_stop_string_leaves_each_tokens_text_with_that_token(page, server):
    whole = answer(server, logprobs=0)
    stop = whole["tokens"][4][-1:] + whole["tokens"][5] + whole["tokens"][6][:1]
    enter(page)
    generate(page, **{"Stop at": stop})
    assert shown(panel(page)) == [*whole["tokens"][:4], whole["tokens"][4][:-1], "", ""]


def test_tokens_are_shaded_on_demand_and_show_their_alternatives_by_keyboard(page, server):
    enter(page)
    generate(page)
    first = panel(page).locator(".token").first
    expect(first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_label("Shade by probability").press("Space")
    expect(first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    for key in ("Tab", "Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expected = answer(server, logprobs=5)
    chips = [json.loads(text) for text in panel(page).locator(".alternatives code").all_text_contents()]
    assert chips[:5] == [alternative["text"] for alternative in expected["top_logprobs"][1]]
    assert json.loads(panel(page).locator(".chosen code").text_content()) == expected["tokens"][1]


def test_the_copied_command_repeats_the_text_and_leaves_the_key_out(page):
    enter(page)
    generate(page, Seed="")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_text("Copied the curl command.")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert "admin-key" not in command
    output = subprocess.check_output(["sh", "-c", command], env=os.environ | {"LORAKEET_API_KEY": "user-key"})
    events = [json.loads(line[5:]) for line in output.split(b"\n") if line.startswith(b"data:")]
    assert "".join(event["text"] for event in events) == "".join(shown(panel(page)))


def test_a_dropped_folder_becomes_a_version_that_can_be_rolled_back_and_deleted(page, server, tiny):
    old = upload(server.http, "second", tiny.first).json()["version"]
    enter(page)
    drop(page, tiny.second)
    expect(page.get_by_role("dialog").get_by_label("Name")).to_have_value("second")
    page.keyboard.press("Enter")
    page.get_by_text("2 versions").click()
    assert server.http.get("/adapters/second").json()["version"] != old

    page.get_by_role("button", name="Make current").press("Enter")
    expect(page.get_by_text(f"second now serves {old}.")).to_be_visible()
    assert server.http.get("/adapters/second").json()["version"] == old

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete second").click()
    expect(panel(page, "second")).to_have_count(0)
    assert server.http.get("/adapters/second").status_code == 404


def test_an_upload_shows_its_progress_and_sends_alpha(page, server, tiny):
    enter(page)
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 2e6}
    session.send("Network.emulateNetworkConditions", slow)
    page.locator("#files").set_input_files(tiny.labml)
    page.get_by_label("Alpha").fill("3")
    page.evaluate(
        """() => {
            const bar = document.querySelector("progress");
            window.shares = [];
            new MutationObserver(() => shares.push(bar.value)).observe(bar, { attributes: true });
        }"""
    )
    page.keyboard.press("Enter")
    expect(panel(page, "my-poet")).to_be_visible()
    assert any(0 < share < 1 for share in page.evaluate("shares"))
    expected = upload(server.http, "other", tiny.labml, alpha="3").json()["version"]
    assert server.http.get("/adapters/my-poet").json()["version"] == expected


def test_refusals_are_shown_where_they_arise(page, tmp_path):
    page.goto("/")
    expect(page.locator("#library-note")).to_contain_text("Enter the key")
    enter(page)
    generate(page, **{"Max tokens": "9999"})
    expect(panel(page).get_by_role("status")).to_contain_text("256")

    (tmp_path / "<img src=x>.zip").write_text("not an archive")
    drop(page, tmp_path / "<img src=x>.zip")
    expect(page.get_by_role("dialog")).to_contain_text("<img src=x>.zip")
    page.keyboard.press("Enter")
    expect(page.locator("#upload-note")).to_contain_class("failed")
    expect(page.get_by_role("button", name="Upload")).to_be_enabled()


def test_escape_stops_a_request(page):
    enter(page)
    page.route("**/generate/stream", lambda route: None)  # held, so that it cannot finish first
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(panel(page).get_by_role("status")).to_have_text("Stopped.")
    expect(page.get_by_role("button", name="Generate")).to_be_visible()


def test_both_pages_fit_a_phone_in_the_dark(page, server, tiny):
    upload(server.http, "n" * 128, tiny.first)
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    for path, last in (("/", "1 version"), ("/docs", "/v1/chat/completions")):
        enter(page, path)
        page.locator("summary", has_text=last).click()
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        expect(page.locator("body")).to_have_css("background-color", "rgb(14, 19, 17)")


def test_the_reference_lists_every_route_and_sends_its_example(page, server):
    enter(page, "/docs")
    paths = server.http.get("/openapi.json").json()["paths"]
    expect(page.locator("details")).to_have_count(sum(map(len, paths.values())))
    route = page.locator("details", has=page.locator("summary").get_by_text("/generate", exact=True))
    route.locator("summary").click()
    expect(route.locator("dt", has_text="repetition_penalty")).to_be_visible()
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text("finish_reason")


@pytest.mark.parametrize("path", ["/", "/docs", "/static/index.html"])
def test_pages_carry_the_policy(server, path):
    policy = server.http.get(path).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
