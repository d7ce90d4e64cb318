"""Turns bad_words and thinking_token_budget into tokens, since the engine knows no text."""

from collections.abc import Iterable

from treadle.messages import ThinkingBudget
from treadle.text.markup.parser import Markup
from treadle.text.tokenizer import Tokenizer


def bad_word_tokens(words: Iterable[str], tokenizer: Tokenizer) -> list[list[int]]:
    """A word has other tokens after a space than at the start of a text, so both are banned."""
    spellings = {space + word.lstrip() for word in words if word.strip() for space in ("", " ")}
    spellings.update(word for word in words if word.isspace())
    return sorted(filter(None, (tokenizer.encode(text, False) for text in spellings)))


class ThinkingBudgets:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._spellings: dict[tuple[bytes, bytes], dict[int, bytes]] = {}

    def of(self, tokens: int | None, markup: Markup | None) -> ThinkingBudget | None:
        if tokens is None or tokens < 0 or markup is None or markup.thinking is None:
            return None
        opening, closing = markup.thinking.opening, markup.thinking.closing
        markers = opening.encode(), closing.encode()
        if markers not in self._spellings:
            texts = enumerate(map(self._tokenizer.token_bytes, range(self._vocab_size)))
            self._spellings[markers] = {
                token: text for token, text in texts if _may_help_spell(text, markers)
            }
        return ThinkingBudget(
            tokens=tokens,
            opening=b"" if markup.starts_thinking else markers[0],
            closing=markers[1],
            closing_tokens=self._tokenizer.encode(closing, False),
            spellings=self._spellings[markers],
        )


def _may_help_spell(text: bytes, markers: Iterable[bytes]) -> bool:
    """Blank tokens count, since they may come before the opening."""
    return not text.strip() or any(
        text in marker or marker[:1] in text or marker[-1:] in text for marker in markers
    )
