"""Finds a model's weights among a GGUF file's tensors, by the gguf package's map of names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from gguf import MODEL_ARCH_NAMES, MODEL_TENSOR, TENSOR_NAMES, TensorNameMap

from treadle.checkpoints.gguf.header import Header
from treadle.checkpoints.views import View
from treadle.errors import TreadleError

_EXPERT = re.compile(r".*?\.(\d+)\..*experts\.(\d+)\.(gate|up|down)_proj(\.weight|\.bias)")
# The converter may join two matrices that have the same input, the first above the second.
_JOINED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# These become settings of the config.
_ROTARY = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


class TensorNames:
    def __init__(self, header: Header, aliases: Mapping[str, str]) -> None:
        """`aliases` has the endings that the converter replaces before it looks a name up."""
        self._header, self._aliases = header, aliases
        self._architecture = name = header.metadata["general.architecture"]
        self._blocks: int = header.metadata[f"{name}.block_count"]
        [number] = (number for number, known in MODEL_ARCH_NAMES.items() if known == name)
        self._map = TensorNameMap(number, self._blocks)

    def find(self, name: str, rows: int, views: Iterable[View]) -> View | None:
        """`views` are where a checkpoint of transformers may have the weight, which has `rows`."""
        for view in self._candidates(name, views):
            if view.source in self._header.tensors:
                return view
            for joined, parts in _JOINED.items():
                for place, part in enumerate(parts):
                    source = view.source.replace(f".{part}.", f".{joined}.")
                    if entry := self._header.tensors.get(source):
                        first = place * (entry.shape[view.index is not None] - rows)
                        return replace(view, source=source, rows=range(first, first + rows))
        return None

    def check_all_used(self, used: set[str]) -> None:
        """A tensor that the model has no place for would change the maths, so it is refused."""
        # The last layers may be those of multi-token prediction, which the model does not need.
        extra = self._header.metadata.get(f"{self._architecture}.nextn_predict_layers", 0)
        spare = tuple(f"blk.{self._blocks - 1 - layer}." for layer in range(extra))
        for name in self._header.tensors:
            if name not in used and name not in _ROTARY and not name.startswith(spare):
                raise TreadleError(
                    f"{self._header.path} has a tensor {name}, which is not supported in the "
                    f"{self._architecture} architecture. Use another model."
                )

    def _candidates(self, name: str, views: Iterable[View]) -> Iterator[View]:
        if match := _EXPERT.fullmatch(name):
            layer, expert, role, ending = match.groups()
            stack = TENSOR_NAMES[MODEL_TENSOR[f"FFN_{role.upper()}_EXP"]].format(bid=layer)
            yield View(stack + ending, index=int(expert))
            return
        for view in (*views, View(name)):
            if source := self._look_up(view.source):
                yield replace(view, source=source)

    def _look_up(self, name: str) -> str | None:
        if name in self._header.tensors:
            return name
        if name == "lm_head.weight":  # the map leaves it out where models are usually tied
            return TENSOR_NAMES[MODEL_TENSOR.OUTPUT] + ".weight"
        for ending, alias in self._aliases.items():
            if name.endswith(ending):
                name = name.removesuffix(ending) + alias
        found: str | None = self._map.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))
        return found
