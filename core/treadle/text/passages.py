"""Cuts a user's text, or Treadle's own sample, into passages that a model reads one by one."""

from itertools import takewhile
from pathlib import Path

from treadle.checkpoints import folder
from treadle.errors import TreadleError
from treadle.models.layout import ModelLayout
from treadle.text.tokenizer import Tokenizer

PASSAGE_TOKENS = 512
# A tokenizer needs some hundred bytes for each character, so a long text is given to it in pieces.
_PIECE = 1 << 18


# What the rotated formats are smoothed for, unless the user gives a text. It is short, since it is
# run in float32, and mixed, so that it wakes most of a model. Changing it changes those weights.
SAMPLE = """\
The ferry left at 6:45, and by noon the fog had lifted. "Did you bring the map?" she asked. He had \
not, so they followed the river until it reached a small town with a mill and two bakeries.

User: Why does ice float, and how can I explain that to a child?
Assistant: Water expands by about 9% when it freezes, because its molecules form an open lattice. \
An object floats if it is less dense than the liquid around it.

## Installing
1. Run `pip install -r requirements.txt`.
2. If the value is missing, the function raises an error; otherwise it returns a new list.

def median(values: list[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]

for (int i = 0; i < n; i++) { total += a[i] * b[i]; }
{"name": "get_weather", "arguments": {"city": "Lisbon", "days": 3}}

Solve 3x + 7 = 22. Subtracting 7 gives 3x = 15, and therefore x = 5.

In 1848, the government agreed to reform taxes, although prices continued to rise.
Mañana vamos al mercado. Das Wetter ist heute schön. 今天的会议改到下午三点。Спасибо за помощь!
"""


def read_text(path: Path) -> str:
    text = folder.read_text(path, if_missing="Give a file with some pages of text.")
    if not text.strip():
        raise TreadleError(f"{path} is empty. Give a file with some pages of text.")
    return text


def sample_passages(tokenizer: Tokenizer, layout: ModelLayout) -> list[list[int]]:
    return cut_passages(SAMPLE, tokenizer, layout, PASSAGE_TOKENS)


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
