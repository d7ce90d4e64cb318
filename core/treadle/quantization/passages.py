"""Cuts a text file into passages that a model reads one by one."""

from itertools import takewhile
from pathlib import Path

from treadle.checkpoints import folder
from treadle.errors import TreadleError
from treadle.models.layout import ModelLayout
from treadle.text.tokenizer import Tokenizer

PASSAGE_TOKENS = 512
# A tokenizer needs some hundred bytes for each character, so a long text is given to it in pieces.
_PIECE = 1 << 18


def read_text(path: Path) -> str:
    text = folder.read_text(path, if_missing="Give a file with some pages of text.")
    if not text.strip():
        raise TreadleError(f"{path} is empty. Give a file with some pages of text.")
    return text


def cut_passages(
    text: str, tokenizer: Tokenizer, layout: ModelLayout, most_tokens: int | None
) -> list[list[int]]:
    """If the text has more than `most_tokens`, passages are taken evenly from all of it."""
    # Each passage begins as a prompt would: some models are lost without their first token.
    marks = zip(tokenizer.encode(""), tokenizer.encode("a"), strict=False)
    opening = [mark for mark, _ in takewhile(lambda pair: pair[0] == pair[1], marks)]
    tokens: list[int] = []
    for start in range(0, len(text), _PIECE):
        tokens += tokenizer.encode(text[start : start + _PIECE])[len(opening) :]
    if max(tokens, default=0) >= layout.vocab_size:
        raise TreadleError(
            f"The text has token {max(tokens)}, and the model has only {layout.vocab_size}. "
            "Check that the tokenizer and the weights belong together."
        )
    length = min(PASSAGE_TOKENS, layout.context, most_tokens or PASSAGE_TOKENS)
    step = max(1, length - len(opening))
    starts = list(range(0, len(tokens), step))
    if most_tokens and (count := most_tokens // length) < len(starts):
        starts = [starts[i * len(starts) // count] for i in range(count)]
    passages = [opening + tokens[start : start + step] for start in starts]
    if not (passages := [passage for passage in passages if len(passage) > 1]):
        raise TreadleError("There are fewer than two tokens to read. Use more text.")
    return passages
