"""The `treadle` command."""

import argparse
import sys
from collections.abc import Sequence

from treadle import TreadleError, __version__
from treadle_api import serve_command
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
    bench = commands.add_parser("bench", help="measure a server's speed", allow_abbrev=False)
    bench_command.add_arguments(bench)

    args, unknown = parser.parse_known_args(argv)
    try:
        if args.command == "bench":
            return bench_command.run(args, unknown)
        if unknown:
            raise TreadleError(f"Unknown argument {unknown[0]}. See `treadle serve --help`.")
        return serve_command.run(args)
    except TreadleError as error:
        print(f"treadle: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
