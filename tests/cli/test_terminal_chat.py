import io
import os
import pty
import select
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import models
from treadle_api import cli

CHAT = [sys.executable, "-m", "treadle_api", "chat"]


def texts(request):
    return [message["content"] for message in request["messages"]]


def test_a_conversation_keeps_its_history_until_it_is_cleared(script, monkeypatch, capsys):
    script.replies = [[{"reasoning": "Hmm."}, "One", "\u2028."], ["Two"], ["Three"]]
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\\\nb\n\nc\n/clear\nd\n/exit\ne\n"))
    assert (
        cli.main(["chat", "--url", script.url, "--system-prompt", "S", "--temperature", "0"]) == 0
    )
    assert capsys.readouterr() == ("One\u2028.\nTwo\nThree\n", "Hmm.")
    assert list(map(texts, script.requests)) == [
        ["S", "a\nb"],
        ["S", "a\nb", "One\u2028.", "c"],
        ["S", "d"],
    ]
    assert (script.requests[0]["model"], script.requests[0]["temperature"]) == ("scripted", 0)


def test_a_reply_cannot_command_the_terminal(script, capsys):
    script.replies = [["\x1b]0;title\x07\x9b2J[red]\tx"]]
    assert cli.main(["chat", "--url", script.url, "--quick", "hi"]) == 0
    assert capsys.readouterr().out == "\\x1b]0;title\\x07\\x9b2J[red]\tx\n"


@pytest.mark.parametrize(
    ("ending", "words"), [("FAIL", "fell over"), ("DROP", "ended before"), (None, "Too long")]
)
def test_a_failed_reply_is_a_failed_exit(script, capsys, ending, words):
    script.replies = [["Half", getattr(script, ending)]] if ending else []
    assert cli.main(["chat", "--url", script.url, "--quick", "hi"]) == 1
    assert words in capsys.readouterr().err


def test_at_a_terminal_it_serves_the_model_itself_and_ctrl_c_stops_only_the_reply():
    ours, theirs = pty.openpty()
    command = [*CHAT, models.SMOL, "--temperature", "0", "--threads", "1"]
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, process_group=0)

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 300)[0], seen
            seen += os.read(ours, 4096)

    try:
        wait_for(b">>> ")
        family = psutil.Process(chat.pid).children(recursive=True)
        os.write(ours, b"Write a very long story about a cat.\n")
        wait_for(b" a cat.\r\n")
        wait_for(b" ")
        os.killpg(chat.pid, signal.SIGINT)
        wait_for(b"(stopped)")
        os.write(ours, b"/clear\nWhat is the capital of France?\n/exit\n")
        wait_for(b"Paris")
        assert chat.wait(120) == 0
        assert len(family) >= 2
        assert not psutil.wait_procs(family, timeout=30)[1]
    finally:
        chat.terminate()
        chat.wait()
        os.close(ours)
        os.close(theirs)
