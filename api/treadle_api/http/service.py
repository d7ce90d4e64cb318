"""What the routes share, and the one path by which every reply is generated."""

import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from treadle.engine.process import EngineProcess
from treadle.text.frontend import Frontend
from treadle.text.reply import Piece, Reply
from treadle_api.http.errors import StatusError
from treadle_api.settings import ServerSettings


@dataclass
class Service:
    settings: ServerSettings
    engine: EngineProcess
    frontend: Frontend | None = None
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def model_name(self) -> str:
        return self.settings.served_model_names[0]

    def ready_frontend(self) -> Frontend:
        if self.frontend is None:
            raise StatusError(503, "The model is loading. Wait for /health.", "model_loading")
        if not self.engine.is_running:
            raise StatusError(503, "The engine has stopped. See the log.", "engine_stopped")
        return self.frontend

    def check_model(self, name: str | None) -> None:
        if name and name not in self.settings.served_model_names:
            message = f"The model {name!r} is not served here. Use {self.model_name!r}."
            raise StatusError(404, message, "model_not_found", "model")

    async def generate(self, replies: Sequence[Reply]) -> AsyncGenerator[tuple[int, Piece]]:
        """Each reply's index and next piece, as they come. Closing it cancels their jobs."""
        open_replies = {reply.job.id: index for index, reply in enumerate(replies)}
        with self.engine.submit([reply.job for reply in replies]) as updates:
            while open_replies:
                update = await updates.get()
                if (index := open_replies.get(update.id)) is None:
                    continue  # already on its way when a stop string ended the reply
                piece = replies[index].add(update)
                if piece.finish_reason:
                    del open_replies[update.id]
                    self.engine.cancel(update.id)
                yield index, piece
