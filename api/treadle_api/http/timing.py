"""Follows one request's replies, for the metrics and for its line in the log."""

import time
from collections.abc import Sequence

from treadle.messages import Update
from treadle.text.reply import Reply
from treadle_api.http.metrics import Metrics


class Timing:
    def __init__(self, metrics: Metrics, replies: Sequence[Reply], arrived: float) -> None:
        self._metrics = metrics
        self._replies = replies
        self._arrived = arrived
        self._submitted = time.monotonic()
        self._began: dict[int, tuple[float, float]] = {}  # its first step, and its first token
        self._latest: dict[int, float] = {}
        self._reasons: dict[int, str] = {}
        self._engine: str | None = None  # the one that answered last
        self._has_failed = False

    def update(self, index: int, update: Update) -> None:
        if update.error:
            self._has_failed = True
            return
        now, self._engine = time.monotonic(), update.engine
        metrics = self._metrics.of(update.engine)
        if index in self._latest:
            for histogram in metrics.token_gaps:
                histogram.observe(now - self._latest[index])
        else:
            # Clamped, since an engine on another machine has another clock.
            self._began[index] = min(now, max(self._submitted, update.scheduled_at)), now
            metrics.first_token.observe(now - self._arrived)
        self._latest[index] = now

    def finish(self, index: int, reason: str) -> None:
        metrics, reply = self._metrics.of(self._engine), self._replies[index]
        (scheduled, first), last = self._began[index], self._latest[index]
        self._reasons[index] = reason
        metrics.ended[reason].inc()
        metrics.latency.observe(last - self._arrived)
        metrics.queue_time.observe(scheduled - self._submitted)
        metrics.prefill_time.observe(first - scheduled)
        metrics.decode_time.observe(last - first)
        metrics.inference_time.observe(last - scheduled)
        metrics.time_per_token.observe((last - first) / max(1, reply.generated - 1))
        metrics.prompt_length.observe(len(reply.job.prompt))
        metrics.reply_length.observe(reply.generated)
        metrics.max_tokens.observe(reply.job.max_tokens)

    def close(self) -> list[str]:
        """Counts the replies that were cut off, and gives the notes for the log."""
        metrics, replies = self._metrics.of(self._engine), self._replies
        if unfinished := len(replies) - len(self._reasons):
            metrics.ended["error" if self._has_failed else "abort"].inc(unfinished)
        else:
            metrics.choices.observe(len(replies))
            metrics.longest_reply.observe(max((reply.generated for reply in replies), default=0))
        return [
            f"{sum(map(len, prompts_of(replies)))} prompt tokens",
            f"{sum(reply.generated for reply in replies)} generated",
            *sorted(set(self._reasons.values())),
        ]


def prompts_of(replies: Sequence[Reply]) -> list[list[int]]:
    """Each one once: the choices for a prompt share its list."""
    return list({id(reply.job.prompt): reply.job.prompt for reply in replies}.values())
