"""Reads the user's messages, and prints replies as they stream."""

import re
import sys
from contextlib import closing, suppress
from importlib import import_module

from rich.console import Console

from treadle import TreadleError
from treadle_api.commands.chat.client import ChatClient

# A model's output must not be able to move the cursor, or to command the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Conversation:
    """Replies go to stdout and all else to stderr, so that a script gets the replies alone."""

    def __init__(self, client: ChatClient, system_prompt: str | None) -> None:
        self.model = client.model
        self._client = client
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._messages = list(self._opening)
        self._side = Console(stderr=True, highlight=False)

    def clear(self) -> None:
        self._messages = list(self._opening)

    def note(self, text: str, end: str = "\n") -> None:
        self._side.out(_visible(text), style="dim", end=end)

    def ask(self, content: str) -> None:
        """What was printed stays in the conversation, even if the reply is cut short."""
        question, text, ending = {"role": "user", "content": content}, "", None
        try:
            with closing(self._client.stream([*self._messages, question])) as deltas:
                for delta in deltas:
                    if delta.reasoning:
                        self.note(delta.reasoning, end="")
                    print(_visible(delta.text), end="", flush=True)
                    text, ending = text + delta.text, delta.finish_reason
        finally:
            if text:
                print(flush=True)
                self._messages += [question, {"role": "assistant", "content": text}]
        if ending == "length":
            self.note("(cut off at the length limit)")


def converse(conversation: Conversation) -> int:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import_module("readline")  # gives input() editing and a history
        conversation.note(f"Chatting with {conversation.model}. /clear starts anew; Ctrl-D leaves.")
    while (message := _read_message(is_typed)) not in (None, "/exit"):
        try:
            if message == "/clear":
                conversation.clear()
            elif message:
                conversation.ask(message)
        except (TreadleError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            conversation.note(str(error) or "(stopped)")
    return 0


def _read_message(is_typed: bool) -> str | None:
    lines: list[str] = []
    try:
        while (line := input(("... " if lines else ">>> ") if is_typed else "")).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) or None
    return "\n".join([*lines, line]).strip()


def _visible(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))
