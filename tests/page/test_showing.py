"""How the chat page shows a conversation, on a desktop and on a phone, and takes the keyboard."""

import pytest
from playwright.sync_api import Error, expect

from tests.support.browser import (
    PHONE,
    PLAIN_HOST,
    button,
    exchange,
    expect_texts,
    say,
    speak,
    titles,
)


def test_markdown_becomes_elements(page, server):
    text = (
        "# Title\n__bold *and* more__, `a*b*c`, snake_case_name, 2 * 3 * 4, main.py and "
        "[a link](http://a.test/b_(c))\n\n3. one\n   - _inner_\n\n> quoted\n\n"
        "| a | b |\n|---|--:|\n| 1 | 2 |\n\n[1]: http://a.test/source\n\n"
        "def f(x):\n    return 2*3*4 + x**2 + (x)**(2)\n\n"
        "```py\nif a < b:\n\n    # **open"
    )
    exchange(page, server, "hi", text)
    answer = page.locator(".answer")
    for selector, words in {
        "h1": "Title",
        "h1 + p": "bold and more, a*b*c, snake_case_name, 2 * 3 * 4, main.py and a link",
        "strong > em": "and",
        "ol[start='3'] ul em": "inner",
        "blockquote": "quoted",
        "td[align=right]": "2",
        "pre .hljs-keyword": "if",
    }.items():
        expect(answer.locator(selector)).to_have_text(words)
    links = answer.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["http://a.test/b_(c)", "http://a.test/source"]
    assert answer.locator("p").last.inner_text() == "def f(x):\n    return 2*3*4 + x**2 + (x)**(2)"
    assert answer.locator("pre").text_content() == "if a < b:\n\n    # **open"


def test_markup_in_any_text_stays_text_and_no_image_is_fetched(page, server):
    markup = (
        '<img src=x onerror=alert(1)><script>alert(1)</script> [x](javascript:alert(1)) <b id="a">'
    )
    exchange(page, server, markup, f"<think>{markup}</think>{markup}")
    for part in (".question", ".thought", ".answer"):
        expect(page.locator(part)).to_have_text(markup)
    expect(titles(page)).to_have_text(markup[:60])
    for language in ("html", '"><b>'):
        exchange(page, server, "code", f"```{language}\n{markup}\n```")
        expect(page.locator("pre").last).to_have_text(markup)
    assert page.locator("#log :is(img, script, a, b)").count() == 0

    exchange(page, server, "image", "![a <b>cat](http://a.test/cat.png) ![](/status) [b](/status)")
    expect(page.locator(".answer a")).to_have_text(["a <b>cat"])
    assert page.locator("#log :is(img, b)").count() == 0


def test_the_browser_itself_refuses_markup_and_other_addresses(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")
        with page.expect_console_message(lambda line: "img-src" in line.text):
            elsewhere = server.url.replace("127.0.0.1", PLAIN_HOST)
            page.evaluate("url => { new Image().src = url }", f"{elsewhere}/static/icon.svg")


def test_a_selection_lasts_while_the_reply_streams(page, server):
    say(page, "hi")
    speak(page, server, "- Keep this and **so", end=False)
    expect(page.locator(".answer")).to_contain_text("so")
    page.locator(".answer li").dblclick(position={"x": 8, "y": 10})
    speak(page, server, " on** more\n\n- Next")
    assert page.evaluate("String(getSelection())") == "Keep"


@pytest.mark.parametrize("host", ["127.0.0.1", PLAIN_HOST])
def test_the_copy_buttons_fill_the_clipboard(server, visit, host):
    page, reply = visit(server.url.replace("127.0.0.1", host)), "So:\n```py\na = '<b>'\nb = 2\n```"
    assert page.evaluate("isSecureContext") == (host != PLAIN_HOST)
    exchange(page, server, "a *b*", reply)
    for name, text in {"message": "a *b*", "reply": reply, "code": "a = '<b>'\nb = 2"}.items():
        page.locator("#toast").evaluate("toast => toast.replaceChildren()")
        button(page, f"Copy {name}").click()
        expect(page.locator("#toast")).to_have_text("Copied")  # the clipboard fills after the click
        page.fill("#message", "")
        page.press("#message", "Control+V")
        expect(page.locator("#message")).to_have_value(text)


def test_on_a_phone_the_conversation_has_the_room(server, visit):
    page = visit(server.url, **PHONE)
    page.fill("#message", "w" * 200)
    button(page, "Send").tap()
    table = f"| Year | Name | Notes |\n|-|-|-|\n| 1991 | {'x' * 60} | {'many words ' * 20} |"
    speak(page, server, f"{table}\n\n```\n{'y' * 200}\n```\n{'z' * 200}")
    assert page.locator("#scroller").bounding_box()["height"] > 520
    scrolls = "node => node.scrollWidth > node.clientWidth"
    parts = ("html", "#scroller", "table", "pre")
    assert [part for part in parts if page.locator(part).evaluate(scrolls)] == ["table", "pre"]
    lines = "cell => { const r = new Range(); r.selectNode(cell.firstChild); return r.getClientRects().length }"  # noqa: E501
    assert page.locator("td").first.evaluate(lines) == 1

    button(page, "Settings").tap()
    expect(page.get_by_label("API key")).to_be_in_viewport(ratio=1)
    button(page, "Done").tap()
    button(page, "Conversations").tap()
    button(page, "New chat").tap()
    expect_texts(page)
    button(page, "Conversations").tap()
    titles(page).tap()
    expect(page.locator("#sidebar")).to_be_hidden()
    expect(page.locator("table")).to_be_visible()


def test_the_keyboard_alone_is_enough(page, server):
    def press(control, key="Shift+Tab"):
        for _ in range(20):
            page.keyboard.press(key)
            if control.evaluate("node => node === document.activeElement"):
                return page.keyboard.press("Enter")
        pytest.fail(f"{control} cannot be reached")

    expect(page.locator("#message")).to_be_focused()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    speak(page, server, "So far", end=False)
    expect_texts(page, "a\nb", "So far")
    page.keyboard.press("Escape")
    press(button(page, "Regenerate"))
    speak(page, server, "Again")
    press(button(page, "Edit"))
    page.keyboard.press("Escape")
    expect(button(page, "Edit")).to_be_focused()
    page.keyboard.type("\nc\n")
    speak(page, server, "Edited")
    press(button(page, "Settings"))
    page.keyboard.press("Escape")
    press(button(page, "New chat"))
    expect_texts(page)
    press(titles(page))
    expect_texts(page, "a\nbc", "Edited")
    press(button(page, "Delete a bc"))
    expect(titles(page)).to_have_count(0)


def test_it_follows_light_and_dark(page):
    for scheme, colour in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(25, 24, 23)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
