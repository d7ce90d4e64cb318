"""What is asked of a server."""

import random
from dataclasses import dataclass

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 40}
# Within any vocabulary, and plain ASCII in the common ones: a prompt of stray bytes invites broken
# UTF-8, which some servers hold back.
_PROMPT_IDS = range(36, 94)


@dataclass(frozen=True)
class Workload:
    """`clients` requests sent at once.

    With `interrupting_tokens`, a prompt of that length is sent as soon as all of them are
    streaming, and only the time until its first token is measured.
    """

    name: str
    clients: int
    input_tokens: int
    output_tokens: int
    interrupting_tokens: int = 0

    @property
    def context(self) -> int:
        return max(self.input_tokens + self.output_tokens, self.interrupting_tokens + 1)


WARM_UP = Workload("warm-up", 1, 16, 4)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode", 1, 32, 128),
        Workload("prefill", 1, 512, 1),
        Workload("batch", 16, 64, 64),
        Workload("long", 1, 4096, 33),
        Workload("longest", 1, 16384, 33),
        Workload("stall", 4, 32, 4064, interrupting_tokens=4096),
    )
}


def random_prompt(length: int) -> list[int]:
    """Never the same twice, so that no prefix cache helps."""
    return random.choices(_PROMPT_IDS, k=length)
