"""Made the other JSON files here. It is kept to show how, and runs only in a checkout of fd9cf9e:

cd CHECKOUT && PYTHONPATH=. .venv/bin/python THIS_FILE
"""

import argparse
import dataclasses
import importlib
import json
import runpy
from pathlib import Path

import httpx

from tests.support.servers import serving
from treadle import backend

HERE = Path(__file__).parent
surface = runpy.run_path(str(HERE / "surface.py"))
config, cli, settings, vllm = map(
    importlib.import_module,
    ("treadle.config", "treadle_api.cli", "treadle_api.settings", "treadle_api.flags.vllm"),
)
# A good value for each setting that "1" does not suit.
VALUES = {
    "backend": ["auto", "reference"],
    "backend_option": ["key=value"],
    "device": ["auto", "cpu"],
    "cpu_isa": ["auto"],
    "quantization": ["None", "fp8", "gptq", "awq"],
    "max_model_len": ["8K", "auto", "-1", "4096"],
    "kv_cache_memory": ["512000000"],
    "gpu_memory_utilization": ["0.5"],
    "data_parallel_size": ["1", "2", "auto"],
    "distributed_executor_backend": ["mp"],
    "generation_config": ["auto", "vllm"],
    "host": ["127.0.0.1"],
    "allowed_origins": ["https://a.example", '["https://a.example"]', "*"],
    "root_path": ["/prefix"],
    "max_body_size": ["1MB"],
    "workloads": ["decode"],
    "url": ["http://127.0.0.1:1"],
}
# These need a file, a cluster or another flag, so only their names and forms are recorded.
NEEDY = ("config", "model_flag", "ssl_certfile", "ssl_keyfile", "ray_address", "max_replicas")


def choices(name):
    return [*config.CHOICES[name], *config._ALIASES.get(name, ())]


def values_of(action):
    if action.nargs == 0:
        return []
    if action.dest in vllm._ONLY:
        return list(vllm._ONLY[action.dest][0])
    if action.dest in config.CHOICES:
        return choices(action.dest)
    return list(VALUES.get(action.dest) or action.choices or settings.CHOICES.get(action.dest, "1"))


def commands():
    refused = [word.removesuffix("=") for word, _ in vllm._entries(vllm._REFUSED)]
    flags, only_known = {}, []
    for name, (module, _) in cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        flags[name] = {flag: values_of(a) for a in parser._actions for flag in a.option_strings}
        if name == "serve":
            actions = [a for a in parser._actions if a.dest in (*refused, *NEEDY)]
            only_known = [flag for action in actions for flag in action.option_strings]
    return {**flags, "serve flags that are only known": only_known}


def llm_settings():
    fields = [field for field in dataclasses.fields(config.EngineConfig) if field.name != "model"]
    values = {f.name: [{} if f.default is dataclasses.MISSING else f.default] for f in fields}
    return values | {name: choices(name) for name in config.CHOICES}


def write(name, content):
    """With one line for each entry, so that a reader can find a name."""

    def lines(part, depth):
        if not (isinstance(part, dict) and depth):
            return json.dumps(part)
        entries = (f"{json.dumps(key)}: {lines(item, depth - 1)}" for key, item in part.items())
        return "{\n" + ",\n".join(entries) + "\n}"

    (HERE / f"{name}.json").write_text(lines(content, 2) + "\n")


if __name__ == "__main__":
    ops = {op.__name__: surface["describe_op"](op.__name__) for op in backend.Op.__subclasses__()}
    modules = {name: surface["describe_module"](name) for name in surface["MODULES"]}
    write("python", {**modules, "ops": ops, "LLM settings": llm_settings()})
    write("commands", commands())
    model = HERE / "models" / "llama-sym_int4"
    with serving(model) as server, httpx.Client(base_url=server.url) as client:
        write("server", surface["describe_server"](client))
