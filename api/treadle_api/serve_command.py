"""`treadle serve`: its flags. Nothing slow is imported until they are known to be good."""

import argparse
import dataclasses
from typing import Any

from treadle import TreadleError
from treadle.config import CHOICES, EngineConfig, flag, parse_options
from treadle.host.discovery import installed_backends
from treadle_api.backend_flags import add_backend_option
from treadle_api.settings import ServerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")

    server = parser.add_argument_group("server")
    server.add_argument("--host", default="127.0.0.1", help="the address (default: 127.0.0.1)")
    server.add_argument("--port", type=int, default=8000, help="0 picks one (default: 8000)")
    server.add_argument("--served-model-name", metavar="NAME", help="the model's name in the API")
    server.add_argument("--api-key", metavar="KEY", help="require this key on all but /health")

    engine = parser.add_argument_group("engine")

    def setting(name: str, text: str, **options: Any) -> None:
        default = getattr(EngineConfig, name)
        if name in CHOICES:
            options["metavar"] = "|".join(CHOICES[name])
        shown = "" if default is None else f" (default: {default})"
        engine.add_argument(flag(name), default=default, help=text + shown, **options)

    count = {"type": int, "metavar": "N"}
    setting("backend", "what runs the model", metavar="|".join(["auto", *installed_backends()]))
    add_backend_option(engine.add_argument)
    setting("device", "one of the backend's devices, such as cpu")
    setting("cpu_isa", "force a tier of kernels, such as avx2 or portable", metavar="TIER")
    setting("threads", "by default, one for each physical core that is allowed", **count)
    setting("load_in_low_bit", "the weights' format in memory")
    setting("dtype", "the least precision for activations, and the KV cache's default type")
    setting("kv_cache_dtype", "auto follows --dtype, or else is float16")
    setting("kv_cache_memory", "such as 512MB; by default 4GB, fitted to model and memory")
    setting("max_model_len", "tokens in a prompt and its reply; by default the model's", **count)
    setting("max_num_batched_tokens", "the most tokens in a step", **count)
    setting("max_num_seqs", "the most requests that run at once; others queue", **count)
    setting("speculative_method", "ngram drafts from the prompt; the output is the same")


def run(args: argparse.Namespace) -> int:
    models = {args.model, args.model_flag} - {None, ""}
    if len(models) != 1:
        raise TreadleError("Name one model: treadle serve HuggingFaceTB/SmolLM2-360M-Instruct")
    if args.api_key is not None and not args.api_key.strip():
        raise TreadleError("--api-key is empty. Give a key, or leave the flag out to need none.")
    args.model = models.pop()
    args.backend_options = parse_options(args.backend_option)
    config = EngineConfig(
        **{
            f.name: getattr(args, f.name)
            for f in dataclasses.fields(EngineConfig)
            if f.name in args
        }
    )

    from treadle_api.server import serve

    settings = ServerSettings(
        served_model_names=(args.served_model_name or config.model,),
        host=args.host,
        port=args.port,
        api_keys=(args.api_key,) if args.api_key else (),
    )
    serve(config, settings)
    return 0
