"""The flag that every command which loads a backend shares."""

from collections.abc import Callable


def add_backend_option(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--backend-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of a backend's own settings, which `treadle doctor` lists; repeatable",
    )
