"""The `treadle bench` command. `treadle --help` imports this, so the rest is imported on use."""

import argparse
import json
import os
import shlex
import sys
from dataclasses import asdict

from treadle import TreadleError
from treadle_api.commands.bench.workloads import WARM_UP, WORKLOADS, Workload
from treadle_api.flags.engine import add_engine_flags
from treadle_api.flags.environment import client_key

_DEFAULT_WORKLOADS = "decode,prefill,batch,long"
_PROFILED_WORKLOADS = "prefill,decode"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="?",
        metavar="MODEL",
        help="start a server for this model; flags of `treadle serve` may follow it",
    )
    parser.add_argument("--url", help="load this OpenAI-compatible server instead")
    parser.add_argument("--api-key", help="the server's API key; or set TREADLE_API_KEY")
    add_engine_flags(parser, "--hf-token")  # kept apart from the flags that are printed
    parser.add_argument("--model", help="the model to ask for (default: the server's first)")
    parser.add_argument(
        "--workloads",
        metavar="NAME,...",
        help="; ".join(map(_describe, WORKLOADS.values())) + f" (default: {_DEFAULT_WORKLOADS})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--profile",
        action="store_true",
        help="run MODEL without a server, and print each op's time and its share of the memory's "
        f"bandwidth and of the integer rate (default workloads: {_PROFILED_WORKLOADS})",
    )
    custom = parser.add_argument_group("a workload of your own")
    custom.add_argument("--clients", type=positive, metavar="N", help="default: 1")
    custom.add_argument("--input-tokens", type=positive, metavar="N", help="each; default: 64")
    custom.add_argument("--output-tokens", type=positive, metavar="N", help="each; default: 64")


def run(args: argparse.Namespace, serve_flags: list[str]) -> int:
    from treadle_api.commands.bench.server import ServerStartError, running_server, treadle_command

    if args.url and serve_flags:
        raise TreadleError(f"--url starts no server, so it cannot take {shlex.join(serve_flags)}")
    if bool(args.url) == bool(args.checkpoint):
        raise TreadleError("give either a MODEL to serve or the --url of a running server")
    workloads = _chosen_workloads(args)
    if args.profile:
        _profile(workloads, args, serve_flags)
        return 0
    if args.url:
        _benchmark(args.url, workloads, args)
        return 0
    serve = shlex.join(["treadle", "serve", args.checkpoint, *serve_flags])
    print(f"starting {serve}", file=sys.stderr)
    command, token = treadle_command(args.checkpoint, serve_flags), getattr(args, "hf_token", None)
    try:
        with running_server(command, token) as server:
            _benchmark(server.url, workloads, args)
    except ServerStartError as error:
        # In `--threads 2 MODEL`, argparse cannot know that 2 belongs to the flag before it.
        if len(serve_flags) > 1 and not serve_flags[-1].startswith("-"):
            hint = f"MODEL was read as {args.checkpoint!r}; it must come before the server's flags"
            raise TreadleError(f"{error} ({hint})") from None
        raise
    return 0


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _profile(workloads: list[Workload], args: argparse.Namespace, serve_flags: list[str]) -> None:
    if args.url:
        raise TreadleError("--profile runs the model itself, so it takes a MODEL and no --url")
    from treadle_api.commands.bench.profile import run_profile

    token = (
        [f"--hf-token={args.hf_token}"] if isinstance(getattr(args, "hf_token", None), str) else []
    )
    run_profile([args.checkpoint, *serve_flags, *token], workloads, args.json)


def _benchmark(url: str, workloads: list[Workload], args: argparse.Namespace) -> None:
    from treadle_api.commands.bench.client import Client
    from treadle_api.commands.bench.load import check_context, measure
    from treadle_api.commands.bench.results import print_table

    client = Client(url, client_key(args.api_key, os.environ), args.model)
    for workload in workloads:
        check_context(client, workload)
    measure(client, WARM_UP)
    results = []
    try:
        for workload in workloads:
            print(f"running {_describe(workload)}", file=sys.stderr)
            results.append(measure(client, workload))
    finally:
        # What was measured before a failure may have taken minutes.
        if results and args.json:
            report = {"model": client.model, "results": [asdict(result) for result in results]}
            print(json.dumps(report, indent=2))
        elif results:
            print_table(client.model, results)


def _chosen_workloads(args: argparse.Namespace) -> list[Workload]:
    custom = []
    if args.clients or args.input_tokens or args.output_tokens:
        sizes = args.clients or 1, args.input_tokens or 64, args.output_tokens or 64
        custom.append(Workload("custom", *sizes))
        if not args.workloads:
            return custom
    default = _PROFILED_WORKLOADS if args.profile else _DEFAULT_WORKLOADS
    names = (args.workloads or default).split(",")
    for name in names:
        if name not in WORKLOADS:
            raise TreadleError(f"unknown workload {name!r}: choose from {', '.join(WORKLOADS)}")
    return [WORKLOADS[name] for name in names] + custom


def _describe(workload: Workload) -> str:
    if workload.interrupting_tokens:
        sizes = f"streams while a prompt of {workload.interrupting_tokens} tokens is read"
    else:
        sizes = f"x ({workload.input_tokens} tokens in, {workload.output_tokens} out)"
    return f"{workload.name}: {workload.clients} {sizes}"
