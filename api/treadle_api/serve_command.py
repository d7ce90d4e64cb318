"""`treadle serve`. Nothing slow is imported until its flags are known to be good."""

import argparse
import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from treadle import TreadleError
from treadle.config import EngineConfig, parse_options
from treadle.logs import log_to_stderr
from treadle_api.flags.environment import bound_cpus, environment_notes, environment_settings
from treadle_api.flags.flag import Flag
from treadle_api.flags.own import own_flags
from treadle_api.flags.vllm import judge_vllm_flags, vllm_flags
from treadle_api.settings import ServerSettings

_log = logging.getLogger(__name__)
_EPILOG = """\
vLLM's other common flags are accepted too, with dashes or underscores. One that
has no effect here is noted in the log; one that cannot be honoured is refused.

examples:
  treadle serve HuggingFaceTB/SmolLM2-360M-Instruct
  treadle serve Qwen/Qwen2.5-7B-Instruct --load-in-low-bit sym_int4
  treadle serve model.Q4_K_M.gguf --host 0.0.0.0 --api-key KEY
  treadle serve --config server.yaml
"""


class Request(NamedTuple):
    config: EngineConfig
    settings: ServerSettings
    notes: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "%(prog)s MODEL [flags]", _EPILOG
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name, folder or GGUF file")
    for title, flags in {**own_flags(), "": list(vllm_flags())}.items():
        group = parser.add_argument_group(title or None)
        for flag in flags:
            # Without defaults, the result holds just what was given.
            group.add_argument(*flag.names, default=argparse.SUPPRESS, **flag.options)


def run(args: argparse.Namespace) -> int:
    config, settings, notes = understand(args, os.environ)
    if cpus := bound_cpus(os.environ):
        os.sched_setaffinity(0, cpus)
    log_to_stderr(settings.log_level)
    for note in notes:
        _log.info("%s", note)

    from treadle_api.server import serve

    serve(config, settings)
    return 0


def understand(args: argparse.Namespace, environment: Mapping[str, str]) -> Request:
    """The command line overrides the config file, which overrides the environment."""
    typed = _given(args)
    filed = _read_config_file(typed["config"]) if "config" in typed else {}
    given = environment_settings(environment) | filed | typed
    notes = judge_vllm_flags(given) + environment_notes(environment)
    if "model" not in given:
        raise TreadleError(
            "Name one model, before the flags: treadle serve HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    if not all(key.strip() for key in given.get("api_keys", ())):
        raise TreadleError(
            "--api-key or its variable is empty. Give a key, or leave both out to need none."
        )
    # In vLLM this one quantizes a float checkpoint, while the others describe the checkpoint.
    if given.get("quantization") == "fp8":
        given.setdefault("load_in_low_bit", "fp8_e4m3")
    if given.get("quantization") in ("fp8", "None"):
        del given["quantization"]
    options = [*filed.get("backend_option", ()), *typed.get("backend_option", ())]
    given["backend_options"] = parse_options(options)
    given["served_model_names"] = tuple(given.get("served_model_names", [given["model"]]))
    given["api_keys"] = tuple(given.get("api_keys", ()))
    given["allowed_origins"] = tuple(o for some in given.get("allowed_origins", ()) for o in some)
    config = EngineConfig(**_fields(EngineConfig, given))
    return Request(config, ServerSettings(**_fields(ServerSettings, given)), notes)


def _given(args: argparse.Namespace) -> dict[str, Any]:
    given = dict(vars(args))
    models = {given.pop("model"), given.pop("model_flag", None)} - {None, ""}
    if len(models) > 1:
        raise TreadleError("Name one model: MODEL and --model differ.")
    return given | {"model": models.pop()} if models else given


def _read_config_file(path: str) -> dict[str, Any]:
    from treadle_api.flags.config_file import read_arguments

    groups: Iterable[Iterable[Flag]] = (*own_flags().values(), vllm_flags())
    arguments = read_arguments(path, (flag for group in groups for flag in group))
    parser = argparse.ArgumentParser(exit_on_error=False, allow_abbrev=False)
    add_arguments(parser)
    try:
        args, extra = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise TreadleError(f"In {path}, {error}") from None
    if extra:
        raise TreadleError(f"A list in {path} has an item that begins with a dash. Change it.")
    return _given(args)


def _fields(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    return {f.name: given[f.name] for f in dataclasses.fields(kind) if f.name in given}
