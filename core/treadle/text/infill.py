"""Fill in the middle: the prompt that asks a code model for the text between two others."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from treadle.errors import InvalidRequestError
from treadle.text.tokenizer import Tokenizer

# The tokens that come before the prefix, the suffix and the middle.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek's bars)
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
)
_SUFFIX_FIRST = ("[SUFFIX]", "[PREFIX]")  # Codestral, whose middle just follows the prefix
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>")
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>")
_MARKERS = (*chain(*_SPELLINGS), *_SUFFIX_FIRST, *_REPOSITORY, *_FILE, *_ENDS)


@dataclass(frozen=True, kw_only=True)
class Infill:
    prefix: str
    suffix: str
    middle: str = ""  # what is already written of it
    files: Sequence[tuple[str, str]] = ()  # the name and text of each other file to be shown

    @property
    def text(self) -> str:
        files = (name + text for name, text in self.files)
        return "".join([*files, self.prefix, self.middle, self.suffix])


def has_infill_tokens(tokenizer: Tokenizer) -> bool:
    return any(len(_ids(each, tokenizer)) == len(each) for each in (*_SPELLINGS, _SUFFIX_FIRST))


def infill_prompt(infill: Infill, tokenizer: Tokenizer) -> list[int]:
    """Other files come first, as they change least from one keystroke to the next."""
    pieces = [*_other_files(infill.files, tokenizer), *_this_file(infill, tokenizer)]
    tokens = tokenizer.encode("")[:1]  # the start token, if the model has one
    markers = tokenizer.marker_ids(_MARKERS)
    for piece in pieces:
        tokens += tokenizer.encode_plain(piece, markers) if isinstance(piece, str) else [piece]
    return tokens


def infill_end_tokens(tokenizer: Tokenizer) -> set[int]:
    """A model may end the middle by starting on another file, or with a token of its own."""
    return set(_ids(_MARKERS, tokenizer))


def _this_file(infill: Infill, tokenizer: Tokenizer) -> list[int | str]:
    # A SentencePiece model was trained with a space before the prefix, and none elsewhere.
    prefix = " " + infill.prefix if tokenizer.strips_first_space else infill.prefix
    for spelling in _SPELLINGS:
        if len(ids := _ids(spelling, tokenizer)) == len(spelling):
            return [ids[0], prefix, ids[1], infill.suffix, ids[2], infill.middle]
    if len(ids := _ids(_SUFFIX_FIRST, tokenizer)) == len(_SUFFIX_FIRST):
        return [ids[0], infill.suffix, ids[1], prefix + infill.middle]
    raise InvalidRequestError(
        "This model cannot fill in the middle, since its vocabulary has no tokens for that. "
        "Leave out the suffix, or serve a code model such as Qwen2.5-Coder.",
        "suffix",
    )


def _other_files(files: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> list[int | str]:
    if not files:
        return []
    repository, separator = _ids(_REPOSITORY, tokenizer)[:1], _ids(_FILE, tokenizer)[:1]
    if not separator:
        return [f"--- {name} ---\n{text}\n\n" for name, text in files]
    pieces: list[int | str] = [*repository, "project\n"] if repository else []
    for name, text in (*files, ("file", "")):  # the last is the one to be filled in
        pieces += [*separator, f"{name}\n{text}"]
    return pieces


def _ids(names: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    return list(tokenizer.marker_ids(names).values())
