"""`treadle doctor`: what to paste into a bug report."""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.config import format_size
from treadle_api.flags.engine import add_engine_flags, backend_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the same facts as JSON")
    add_engine_flags(parser, "--backend-option")


def run(args: argparse.Namespace) -> int:
    options = backend_options(args)

    from treadle_api.commands.diagnosis import diagnose

    report = diagnose(options)
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    return 1 if "error" in report["auto"] else 0


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    cpu, limits, auto = report["cpu"], report["limits"], report["auto"]
    yield "Versions: " + ", ".join(f"{name} {text}" for name, text in report["versions"].items())
    yield f"CPU: {cpu['name']}, {cpu['physical_cores']} cores, {cpu['logical_cores']} threads"
    yield f"Features: {' '.join(cpu['features']) or 'none reported'}"
    yield f"Threads: {limits['threads']} ({limits['threads_reason']})"
    free, total = format_size(limits["memory_available"]), format_size(limits["memory_total"])
    yield f"Memory: {free} available of {total}"
    for backend in report["backends"]:
        yield f"\nBackend {backend['name']} ({backend['package']})"
        yield from (f"  {line}" for line in _backend_lines(backend))
    yield ""
    yield from (f"Warning: {warning}" for warning in auto["warnings"])
    if "error" in auto:
        yield f"auto has no choice: {auto['error']}"
    else:
        yield "auto chooses {backend} on {device}, tier {tier} ({reason})".format_map(auto)


def _backend_lines(backend: Mapping[str, Any]) -> Iterator[str]:
    for device in backend["devices"]:
        yield (
            f"{device['name']}, tier {device['tier']}: score {device['score']}, "
            f"{format_size(device['memory'])} free, weights {' '.join(device['formats'])}, "
            f"cache {' '.join(device['cache_dtypes'])}; {_execution(device)}"
        )
    for problem in backend["unavailable"]:
        tier = f"tier {problem['tier']} is " if problem["tier"] else ""
        state = "broken" if problem["broken"] else "unavailable"
        yield f"{tier}{state}: {problem['reason']}. {problem['remedy']}".rstrip()
    for key, text in backend["options"].items():
        yield f"--backend-option {key}: {text}"


def _execution(device: Mapping[str, Any]) -> str:
    if not device["ops"]:
        return "every model is interpreted"
    if others := device["interpreted_ops"]:
        return f"models are compiled, but interpreted if they have {', '.join(others)}"
    return "every model is compiled"
