"""Describes the public surface as plain data, and says what one description lacks of another."""

import dataclasses
import importlib
import inspect
import json
import re
import typing
from collections.abc import Mapping
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from treadle import backend

HERE = Path(__file__).parent
MODULES = ("treadle", "treadle.backend", "treadle.contract")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# A parameter is described as [name, kind], with its default as a third item if it has one.
_PARAMETERS = "parameters"


def recorded(name):
    return json.loads((HERE / f"{name}.json").read_text())


def describe_module(name):
    module = importlib.import_module(name)
    return {each: describe(getattr(module, each)) for each in module.__all__}


def describe(value):
    if inspect.isclass(value):
        return _describe_class(value)
    if callable(value):
        return {_PARAMETERS: _parameters(value)}
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {f.name: repr(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return "text" if isinstance(value, str) else repr(value)


def _describe_class(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("treadle")]
    names = {name for base in ours for name in vars(base)}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    members = {field.name: "attribute" for field in fields if not field.name.startswith("_")}
    for name in sorted(names - members.keys()):
        if not name.startswith("_") or name in ("__init__", "__call__"):
            member = getattr(kind, name)
            members[name] = describe(member) if inspect.isfunction(member) else "attribute"
    if typing.Protocol in kind.__mro__:
        members.pop("__init__", None)  # typing's own
    bases = [base for base in kind.__mro__[1:] if base in ours or issubclass(base, Exception)]
    return {"bases": {base.__name__: True for base in bases}, "members": members}


def _parameters(function):
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def describe_op(name):
    op = getattr(backend, name)
    hints = typing.get_type_hints(op)
    return {
        field.name: " ".join(re.sub(r"typing\.|<class '|'>", "", str(hints[field.name])).split())
        for field in dataclasses.fields(op)
    }


def describe_server(client: httpx.Client):
    """The labels of each metric, and the keys of /status."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    metrics = {
        sample.name: {"type": family.type, **dict.fromkeys(sample.labels, "label")}
        for family in families
        for sample in family.samples
        if not sample.name.endswith("_created")  # prometheus_client's own
    }
    return {"metrics": metrics, "status": _keys(client.get("/status").json())}


def _keys(value):
    if isinstance(value, list) and value:
        return {"each": _keys(value[0])}
    return {key: _keys(item) for key, item in value.items()} if isinstance(value, dict) else {}


def breaks(old, new, path=""):
    """What `new` has lost or changed. What it has only added is no break."""
    if path.endswith(_PARAMETERS):
        return [f"{path}: {text}" for text in _parameter_breaks(old, new)]
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{path} was {old}, and is {new}"]
    gone = [f"{path}/{key} is gone" for key in old if key not in new]
    kept = [key for key in old if key in new]
    return gone + [text for key in kept for text in breaks(old[key], new[key], f"{path}/{key}")]


def _parameter_breaks(old, new):
    yield from (f"{each} is gone or changed" for each in old if each not in new)
    for each in new:
        if each not in old and len(each) == 2 and not each[1].startswith("VAR_"):
            yield f"{each[0]} is required"
    before, now = ([name for name, kind, *_ in p if kind in _POSITIONAL] for p in (old, new))
    if now[: len(before)] != before:
        yield f"the order was {before}, and is {now}"
