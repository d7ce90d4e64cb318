"""Several models: which ones are meant, and which settings they can have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle import TreadleError
from treadle.config import EngineConfig, flag
from treadle_api.settings import OF_THE_SERVER, ServerSettings

Given = dict[str, Any]
_MOST_MODELS = 64
_NOTHING = ("", "null", "Null", "NULL", "~")
_EXAMPLE = "Write each model under `models:` like `- model: Qwen/Qwen3-0.6B`."
# These describe one model's files. Another model would give wrong answers with them, or none.
_OF_ONE_MODEL = (
    *("revision", "tokenizer", "chat_template", "hf_overrides", "task"),
    *("speculative_model", "lora_modules"),
)
_FLAGS = {"api_keys": "--api-key", "log_requests": "--disable-log-requests"} | {
    "unlogged_paths": "--disable-access-log-for-endpoints"
}


def split_off_list(content: Mapping[str, Any], path: str) -> tuple[Given, list[Given]]:
    """A config file's settings for all models, and each entry of its list."""
    common = dict(content)
    if "models" not in common and not isinstance(common.get("model"), list):
        return common, []
    if "models" in common and "model" in common:
        raise TreadleError(f"{path} has both model and models. {_EXAMPLE}")
    listed = common.pop("models" if "models" in common else "model")
    if not (isinstance(listed, list) and listed):
        raise TreadleError(f"models in {path} is not a list of models. {_EXAMPLE}")
    entries = [item if isinstance(item, dict) else {"model": item} for item in listed]
    for number, entry in enumerate(entries, 1):
        if not (isinstance(entry.get("model"), str) and entry["model"] not in _NOTHING):
            raise TreadleError(f"Entry {number} of models in {path} names no model. {_EXAMPLE}")
    return common, entries


def choose_entries(named: Sequence[str], listed: Sequence[Given]) -> list[Given]:
    """Models on the command line replace the file's list, and keep the settings that it gives."""

    def entries_for(name: str) -> list[Given]:
        known = [e for e in listed if name in (e["model"], *e.get("served_model_names", ()))]
        return known or [{"model": name}]

    entries = [entry for name in named for entry in entries_for(name)] or list(listed)
    if len(entries) > _MOST_MODELS:
        raise TreadleError(f"A server takes up to {_MOST_MODELS} models. Start a second one.")
    return entries


def check_common(common: Given) -> None:
    for name in _OF_ONE_MODEL:
        if common.get(name):
            raise TreadleError(
                f"{flag(name)} is for one model, and there are several. "
                "Give it in that model's entry under `models:` in a --config file."
            )


def if_pooling(entry: Given, config: EngineConfig) -> Given:
    """What changes if the model turns out to embed or score, which only its files can tell.

    Settings for all models are meant for the chat models. These would spoil an embedder's results,
    keep it from starting or set memory aside in vain, so it takes them only from its own entry.
    """
    usual: Given = {"max_model_len": None, "kv_cache_memory": None, "speculative_method": "off"}
    if config.load_in_low_bit not in ("fp16", "bf16", "fp32"):
        usual["load_in_low_bit"] = "auto"
    if config.kv_cache_dtype in ("int8", "rot_int8"):
        usual["kv_cache_dtype"] = "auto"
    return {name: entry.get(name, value) for name, value in usual.items()}


def share_out_names(common: Given, count: int) -> list[Given]:
    """Takes --served-model-name out of what all have in common, and gives each model its own."""
    names = common.pop("served_model_names", None)
    if names and len(names) != count:
        raise TreadleError(
            f"There are {count} models, and --served-model-name gives {len(names)}. Give one name "
            "for each, in order, or give a model's names in its entry in a --config file."
        )
    return [{"served_model_names": [names[i]]} if names else {} for i in range(count)]


def check_together(each: Sequence[ServerSettings]) -> None:
    names = [
        name for s in each for name in {n.removesuffix(":latest") for n in s.served_model_names}
    ]
    if "" in names:
        raise TreadleError("A --served-model-name is empty. Give a name, or leave it out.")
    names += [name.removesuffix(":latest") for s in each for name, _ in s.lora_modules]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise TreadleError(
            f"Two models have the name {twice!r}. Give each its own with --served-model-name, "
            "or in --lora-modules."
        )
    for name in OF_THE_SERVER:
        if len({getattr(settings, name) for settings in each}) > 1:
            raise TreadleError(
                f"{_FLAGS.get(name, flag(name))} is for the whole server, not for one model. "
                "Move it out of the list, to the top of the config file."
            )
    if each[0].distributed_executor_backend == "ray":
        raise several_on_ray()


def several_on_ray() -> TreadleError:
    return TreadleError(
        "Several models on one port are not supported on Ray. Serve each as an application of "
        "its own, or leave out --distributed-executor-backend ray."
    )
