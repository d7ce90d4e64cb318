"""The flag that every command which loads a backend shares."""

from collections.abc import Callable

from treadle_api.flags.flag import Flag

BACKEND_OPTION = Flag(
    "--backend-option",
    action="append",
    metavar="KEY=VALUE",
    help="one of a backend's own settings, which `treadle doctor` lists; repeatable",
)


def add_backend_option(add_argument: Callable[..., object]) -> None:
    add_argument(*BACKEND_OPTION.names, default=[], **BACKEND_OPTION.options)
