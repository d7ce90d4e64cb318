"""`treadle contract`: runs the contract suite on an installed backend."""

import argparse
from itertools import groupby

from treadle import TreadleError
from treadle.runtime.discovery import installed_backends
from treadle_api.flags.engine import add_engine_flags, backend_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    backends = "|".join(installed_backends())
    parser.add_argument("--backend", required=True, metavar=backends, help="the one to check")
    add_engine_flags(parser, "--backend-option")
    parser.add_argument("--device", default="auto", help="only this device (default: all)")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="only checks with this in their tier or name"
    )


def run(args: argparse.Namespace) -> int:
    options = backend_options(args)

    from treadle.contract import ContractError, checks

    listed = checks(args.backend, device=args.device, options=options)
    chosen = [check for check in listed if args.only in str(check)]
    if not chosen:
        raise TreadleError(f"No check has {args.only!r} in its name. Try an op, such as matmul.")
    failed = 0
    for target, group in groupby(chosen, key=lambda check: check.target):
        members, passed = list(group), 0
        for check in members:
            try:
                check.run()
                passed += 1
            except ContractError as error:
                print(f"FAILED {error}", flush=True)
        print(f"{target}: {passed} of {len(members)} checks passed", flush=True)
        failed += len(members) - passed
    return 1 if failed else 0
