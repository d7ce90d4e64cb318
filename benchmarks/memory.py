"""How much memory a server has used."""

import re
from pathlib import Path

from treadle_api.commands.bench.server import Server


def peak_memory(server: Server) -> int:
    """The sum of each process's peak resident size.

    An upper bound: the peaks need not coincide, and shared libraries count in every process. But
    the kernel keeps it, so it misses no spike and takes no time from the server.
    """
    statuses = "".join(Path(f"/proc/{p.pid}/status").read_text() for p in server.processes())
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", statuses)))
