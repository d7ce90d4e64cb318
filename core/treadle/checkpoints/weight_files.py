"""Which of a model's files hold its weights."""

import fnmatch
import re
from collections.abc import Collection
from pathlib import Path

from treadle.checkpoints.folder import as_type, read_json
from treadle.errors import TreadleError

_USUAL_NAMES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
# Fine-tuning leaves other files beside the weights, so only these can stand in for them.
_OTHER_NAMES = {"safetensors": "*.safetensors", "pt": "pytorch_model*.bin"}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)")


def weight_names(folder: Path, present: Collection[str], load_format: str) -> list[str]:
    """`present` names the model's files, of which `folder` needs to have only the indexes."""
    kinds = list(_USUAL_NAMES) if load_format == "auto" else [load_format]
    for kind in kinds:
        single = _USUAL_NAMES[kind]
        if single in present:
            return [single]
        if (index := f"{single}.index.json") in present:
            shards = _indexed(folder / index)
            if any(shard in present for shard in shards):  # an index can outlive its shards
                return shards
    for kind in kinds:
        others = fnmatch.filter(present, _OTHER_NAMES[kind])
        firsts = {
            all_parts(n)[0] for n in others if "/" not in n and not n.startswith(("adapter", "."))
        }
        if len(firsts) == 1:
            return all_parts(firsts.pop())
    raise TreadleError(
        f"{folder} has no {' or '.join(_USUAL_NAMES[kind] for kind in kinds)}, whole or in shards. "
        + ("Download the whole model." if load_format == "auto" else "Check --load-format.")
    )


def gguf_names(model: str, present: Collection[str], wanted: str | None) -> list[str]:
    """The parts of one GGUF model. `wanted` is a file's name, or a quantization's."""
    files = (name for name in present if name.lower().endswith(".gguf") and "mmproj" not in name)
    models = sorted({all_parts(name)[0] for name in files})
    if wanted and wanted in present:
        return all_parts(wanted)
    if len(models) == 1 and not wanted:
        return all_parts(models[0])
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted or 'Q4_K_M')}(-\d+-of-\d+)?\.gguf$", re.I)
    # Some repositories offer a model both whole and split. The whole one sorts last.
    found = {ending.sub("", name): name for name in models if ending.search(name)}
    if len(found) != 1:
        raise TreadleError(
            f"{model} does not name one GGUF file. "
            + (f"Add one of: /{', /'.join(models)}." if models else "It holds none.")
        )
    return all_parts(*found.values())


def all_parts(name: str) -> list[str]:
    """A shard's name tells how many there are, so that a missing one can be named."""
    if not (match := _SHARD.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{i + 1:05}-of-{match[2]}{match[3]}" for i in range(int(match[2]))]


def _indexed(index: Path) -> list[str]:
    problem, listed = f"{index} has no weight_map of file names", read_json(index).get("weight_map")
    shards = as_type(listed, dict[str, str], problem, "Download it again.")
    return sorted(set(shards.values()))
