"""What the chat page keeps in the browser."""

import json
import random

from playwright.sync_api import expect

from tests.support.browser import (
    LAUNCH,
    button,
    chat_requests,
    contents,
    exchange,
    expect_texts,
    say,
    set_settings,
    speak,
    titles,
    wait_for_reply,
)
from tests.support.servers import wait_until

# As version 1 stores it. Users have such records, so this is never edited.
VERSION_1 = {
    "version": 1,
    "id": "old",
    "revision": "r",
    "title": "Hello",
    "updated": 1,
    "turns": [
        {
            "question": {"text": "Hello", "images": []},
            "reply": {
                "text": "**Hi**",
                "reasoning": "Hm",
                "model": "gone",
                "context": 512,
                "leftOut": {"turns": 0, "images": 0},
                "ending": "length",
                "usage": {
                    "prompt_tokens": 9,
                    "completion_tokens": 3,
                    "prompt_tokens_details": {"cached_tokens": 8},
                },
                "speed": 12.5,
            },
        }
    ],
}
STORE = """([version, record]) => new Promise((done) => {
    indexedDB.deleteDatabase("treadle");
    const request = indexedDB.open("treadle", version);
    request.onupgradeneeded = () => {
        const store = request.result.createObjectStore("conversations", {keyPath: "id"});
        store.createIndex("listing", ["updated", "title"]);
        store.put(record);
    };
    request.onsuccess = () => done(request.result.close());
})"""
STORED = """async () => {
    const { list, read } = await import("/static/database.js");
    return Promise.all((await list()).map(({ id }) => read(id)));
}"""
# As a slow disk does, this keeps every save waiting, until `isStalled` is cleared.
STALL = """() => new Promise((done) => {
    window.isStalled = true;
    indexedDB.open("treadle").onsuccess = ({ target: { result } }) => {
        const store = result.transaction("conversations", "readwrite").objectStore("conversations");
        const spin = () => { if (isStalled) store.count().onsuccess = spin; };
        done(spin());
    };
})"""
WOULD_ASK_BEFORE_LEAVING = """!dispatchEvent(new Event("beforeunload", {cancelable: true}))"""


def wait_until_stored(page, *answers):
    """The last answer of each conversation, from the oldest."""

    def stored():
        return tuple(each["turns"][-1]["reply"]["text"] for each in page.evaluate(STORED))

    wait_until(lambda: stored() == answers, 30)


def test_conversations_and_settings_last_until_they_are_deleted(page, server, visit):
    set_settings(page, system="Be brief.", key="sesame")
    exchange(page, server, "one", "A")
    button(page, "New chat").click()
    say(page, "two")
    speak(page, server, "So far", end=False)
    page.go_back()
    expect_texts(page, "one", "A")
    page.go_forward()
    expect_texts(page, "two", "So far")
    wait_until_stored(page, "A", "So far")
    page.fill("#message", "unsent")
    page.reload()
    expect_texts(page, "two", "So far")
    expect(titles(page)).to_have_text(["two", "one"])
    fields = ("#system", "#key", "#message")
    assert list(map(page.input_value, fields)) == ["Be brief.", "sesame", "unsent"]
    other = visit(server.url, page.context)
    assert list(map(other.input_value, fields)) == ["Be brief.", "", ""]

    button(page, "Delete two").click()
    expect(titles(other)).to_have_text(["one"])
    button(page, "Settings").click()
    button(page, "Delete everything").click()
    wait_until_stored(page)
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0


def test_a_reply_goes_on_while_another_conversation_is_open(page, server):
    say(page, "one")
    speak(page, server, "So far", end=False)
    button(page, "New chat").click()
    speak(page, server, " and on", end=False, finish_reason="length")
    wait_until_stored(page, "So far and on")
    expect_texts(page)
    # As when a piece of a reply comes between a change of address and that change's event.
    race = """async link => {
        const { conversationEvents } = await import("/static/conversations.js");
        location.hash = link.hash;
        conversationEvents.dispatchEvent(new Event("changed"));
    }"""
    titles(page).evaluate(race)
    expect_texts(page, "one", "So far and on")


def test_a_reply_is_shown_as_finished_only_once_it_is_stored(page, server):
    say(page, "one")
    speak(page, server, "So far", end=False)
    wait_until_stored(page, "So far")
    page.evaluate(STALL)
    speak(page, server, " and on", end=False, finish_reason="length")
    expect(button(page, "Send")).to_be_enabled()  # slow storage does not hold up the chat
    expect_texts(page, "one", "So far and on")
    assert page.inner_text("footer") == "…"
    assert page.evaluate(WOULD_ASK_BEFORE_LEAVING)

    page.evaluate("isStalled = false")
    wait_for_reply(page)
    assert not page.evaluate(WOULD_ASK_BEFORE_LEAVING)
    page.reload()
    expect_texts(page, "one", "So far and on")
    expect(page.locator("footer")).to_contain_text("Cut off at the length limit")


def test_version_1_opens_and_a_later_version_is_left_alone(page, server):
    page.evaluate(STORE, [1, VERSION_1])
    page.goto(f"{server.url}/#old")
    expect_texts(page, "Hello", "Hi")
    figures = "3 tokens · 12.5 tokens/s · 8 of 9 prompt tokens cached · Cut off at the length limit"
    expect(page.locator("footer")).to_have_text(figures)
    sent = chat_requests(page)
    exchange(page, server, "More", "ok")
    assert (sent[0]["model"], contents(sent[0])) == ("tiny", ["Hello", "**Hi**", "More"])

    page.evaluate(STORE, [2, VERSION_1])
    page.reload()
    expect(page.locator("#unsaved")).to_contain_text("a newer version")


def test_two_tabs_follow_each_other_and_keep_both_sides_of_a_clash(page, server, visit):
    exchange(page, server, "one", "A")
    other = visit(page.url, page.context)
    exchange(other, server, "two", "B")
    expect_texts(page, "one", "A", "two", "B")
    wait_for_reply(page)

    waiting = []
    page.route("**/completions", lambda route: waiting.append(route))
    button(page, "Regenerate").click()
    exchange(other, server, "three", "C")
    wait_until_stored(other, "C")
    waiting[0].continue_()
    speak(page, server, "D")
    expect(page.locator("#toast")).to_contain_text("Both versions are in the list")
    wait_until_stored(page, "C", "D")
    page.reload()
    expect_texts(page, "one", "A", "two", "D")
    expect_texts(other, "one", "A", "two", "B", "three", "C")


def test_a_full_storage_is_reported_and_the_save_is_tried_again(page, server):
    limit = page.context.new_cdp_session(page)
    quota = 300_000  # an empty database takes 74 kB in some versions of Chromium
    limit.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": quota})
    exchange(page, server, "small", "A")
    wait_until_stored(page, "A")
    button(page, "New chat").click()
    noise = random.Random(0).randbytes(quota).hex()
    event = {"choices": [{"delta": {"reasoning": noise, "content": "B"}}]}
    body = f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"
    page.route("**/completions", lambda route: route.fulfill(body=body))
    say(page, "large")
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    expect(page.locator("a.unsaved")).to_have_text("large")
    limit.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    button(page, "Delete small").click()
    wait_until_stored(page, "B")
    expect(page.locator("#unsaved")).to_be_empty()


def test_with_storage_blocked_it_chats_warns_and_offers_a_download(
    browser, server, cleanup, visit, tmp_path
):
    (tmp_path / "Default").mkdir()
    blocking = {"profile": {"default_content_setting_values": {"cookies": 2}}}
    (tmp_path / "Default/Preferences").write_text(json.dumps(blocking))
    context = browser.browser_type.launch_persistent_context(tmp_path, **LAUNCH)
    page = visit(server.url, cleanup.enter_context(context))
    expect(page.locator("#unsaved")).to_contain_text("storage is blocked")
    exchange(page, server, "one", "A")
    button(page, "New chat").click()
    titles(page).click()
    expect_texts(page, "one", "A")
    with page.expect_download() as download:
        button(page, "Download this conversation").click()
    saved = json.loads(download.value.path().read_text())
    assert (saved["version"], saved["turns"][0]["reply"]["text"]) == (1, "A")
    with page.expect_event("dialog", lambda dialog: dialog.type == "beforeunload"):
        page.reload()
