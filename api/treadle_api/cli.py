"""The `treadle` command."""

import argparse
import sys
from collections.abc import Sequence

from treadle import TreadleError, __version__
from treadle_api import contract_command, doctor_command, serve_command
from treadle_api.bench import command as bench_command

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="treadle", description="An OpenAI-compatible LLM server.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"treadle {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False)
    serve_command.add_arguments(serve)
    serve.set_defaults(run=serve_command.run)
    bench = commands.add_parser("bench", help="measure a server's speed", allow_abbrev=False)
    bench_command.add_arguments(bench)
    doctor = commands.add_parser("doctor", help="show the machine and backends", allow_abbrev=False)
    doctor_command.add_arguments(doctor)
    doctor.set_defaults(run=doctor_command.run)
    contract = commands.add_parser("contract", help="test a backend", allow_abbrev=False)
    contract_command.add_arguments(contract)
    contract.set_defaults(run=contract_command.run)

    args, unknown = parser.parse_known_args(argv)
    try:
        if args.command == "bench":
            return bench_command.run(args, unknown)
        if unknown:
            raise TreadleError(
                f"Unknown argument {unknown[0]}. See `treadle {args.command} --help`."
            )
        return int(args.run(args))
    except TreadleError as error:
        print(f"treadle: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
