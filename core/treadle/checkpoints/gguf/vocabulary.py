"""The tokenizer that a GGUF file's metadata stands for."""

from collections.abc import Sequence
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from treadle.checkpoints.gguf.header import Header
from treadle.errors import TreadleError

_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BY_THREE_DIGITS = _WORDS + r"|\p{N}{1,3}" + _MARKS + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_PATHS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES

_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN = ("qwen2", "deepseek-r1-qwen")
# A file names its way of cutting text into words, and does not spell it out.
_SPLITS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (_BY_THREE_DIGITS,)),
    **dict.fromkeys(_QWEN, (_WORDS + r"|\p{N}" + _MARKS + _SPACES,)),
    "tekken": ("|".join(_CASED) + r"|\p{N}" + _PATHS,),
    "gpt-4o": ("|".join(word + _SUFFIX for word in _CASED) + r"|\p{N}{1,3}" + _PATHS,),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"),
}
# These take a whole word that is in the vocabulary without merging, and start with a token.
_WHOLE_WORDS = (*_LLAMA3, "tekken")
# Many files name only the end of a text, while their chat template ends a turn with another.
_TURN_ENDS = frozenset({"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"})
_ENDS = _TURN_ENDS | {"<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>"}
# Files of fine-tunes often mark these as text. "</s>" is not among them: to Gemma, it is HTML.
_ALWAYS_CONTROL = _TURN_ENDS | {"<|im_start|>", "<start_of_turn>", "<|endoftext|>"}
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "▁"
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class Vocabulary:
    """Raises KeyError for what the file lacks."""

    def __init__(self, header: Header) -> None:
        self._path, self._metadata = header.path, header.metadata
        self._tokens: list[str] = header.metadata["tokenizer.ggml.tokens"]
        types = self._get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        self._types: list[int] = [
            TokenType.CONTROL if token in _ALWAYS_CONTROL else kind
            for token, kind in zip(self._tokens, types, strict=True)
        ]

    def end_tokens(self) -> list[int]:
        named = {self._id(role) for role in ("eos", "eot", "eom")}
        usual = {
            i
            for i, token in enumerate(self._tokens)
            if token in _ENDS and self._types[i] == TokenType.CONTROL
        }
        return sorted(i for i in named | usual if i is not None)

    def settings(self) -> dict[str, Any]:
        """The content of tokenizer_config.json."""
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {f"{ours}_token": self._id(theirs) for ours, theirs in roles.items()}
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": self._chat_templates(),
            # transformers makes each of these special, which would hide an ordinary word.
            **{
                name: self._tokens[i]
                for name, i in ids.items()
                if i is not None and (self._types[i] != TokenType.NORMAL or i == self._id("eos"))
            },
        }

    def tokenizer(self) -> Tokenizer:
        kind, split = self._get("model"), self._get("pre")
        if kind == "llama":
            tokenizer = self._sentence_piece()
        elif kind == "gpt2" and split in _SPLITS:
            tokenizer = self._byte_level(split)
        else:
            raise TreadleError(
                f"The tokenizer of {self._path} ({kind}, with the pre-tokenizer {split}) is not "
                "supported. Serve it with --tokenizer and the original model's name or folder."
            )
        tokenizer.add_tokens(self._added_tokens())
        if (first := self._start_token()) is not None:
            start = {"id": "start", "ids": [first], "tokens": [self._tokens[first]]}
            tokenizer.post_processor = processors.TemplateProcessing(
                single="start $A", pair="start $A $B", special_tokens=[start]
            )
        return tokenizer

    def _start_token(self) -> int | None:
        usual = self._get("model") == "llama" or self._get("pre") in _WHOLE_WORDS
        return self._id("bos") if self._get("add_bos_token", usual) else None

    def _chat_templates(self) -> str | list[dict[str, str]] | None:
        named = {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": self._with_start(text)
            for key, text in self._metadata.items()
            if text and (key == _TEMPLATE or key.startswith(_TEMPLATE + "."))
        }
        if named.keys() <= {"default"}:
            return named.get("default")
        return [{"name": name, "template": text} for name, text in named.items()]

    def _with_start(self, template: str) -> str:
        """llama.cpp adds the start token to a chat too, so some files' templates leave it out."""
        first = self._start_token()
        if first is None or "bos_token" in template or self._tokens[first] in template:
            return template
        return "{{ bos_token }}" + template

    def _byte_level(self, split: str) -> Tokenizer:
        merges = [tuple(merge.split(" ")) for merge in self._metadata["tokenizer.ggml.merges"]]
        tokenizer = Tokenizer(models.BPE(self._ids(), merges, ignore_merges=split in _WHOLE_WORDS))
        if split in _QWEN:
            tokenizer.normalizer = normalizers.NFC()
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentence_piece(self) -> Tokenizer:
        merges = _merges(self._tokens, self._types, self._metadata["tokenizer.ggml.scores"])
        unknown = self._tokens[self._id("unknown") or 0]
        model = models.BPE(
            self._ids(), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True
        )
        tokenizer = Tokenizer(model)
        before: list[Any] = [normalizers.Replace(" ", _SPACE)]
        after: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", True):
            before.insert(0, normalizers.Prepend(_SPACE))
            after.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer = normalizers.Sequence(before)
        tokenizer.decoder = decoders.Sequence(after)
        return tokenizer

    def _ids(self) -> dict[str, int]:
        """Without the made-up names that pad the vocabulary to the embedding's size."""
        count = len(self._tokens)
        while count and self._types[count - 1] == TokenType.UNUSED:
            count -= 1
        return {token: i for i, token in enumerate(self._tokens[:count])}

    def _added_tokens(self) -> list[AddedToken]:
        ends = set(self.end_tokens())
        # Phi-3's markers swallow the white space after them, which its files do not record.
        is_phi3 = self._metadata["general.architecture"] == "phi3" and self._get("model") == "llama"
        return [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED or i in ends,
                normalized=False,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for i, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _id(self, role: str) -> int | None:
        usual = _SENTENCE_PIECE_IDS if self._get("model") == "llama" else {}
        token = self._get(f"{role}_token_id", usual.get(role, -1))
        return token if 0 <= token < len(self._tokens) else None


def _merges(
    tokens: Sequence[str], types: Sequence[int], scores: Sequence[float]
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece with the best score."""
    entries = zip(tokens, types, scores, strict=True)
    pieces = {token: score for token, kind, score in entries if kind == TokenType.NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: (-pieces[piece], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
