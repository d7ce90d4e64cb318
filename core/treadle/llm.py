"""The Python API: the server's engine, in the caller's process."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.completion import Completion, TokenLogprob
from treadle.config import EngineConfig
from treadle.engine.engine import Engine
from treadle.engine.model import load_model
from treadle.messages import Score
from treadle.models.finding import find_model
from treadle.sampling_params import SamplingParams
from treadle.text.chat import Chat
from treadle.text.frontend import Frontend
from treadle.text.loading import open_tokenizer
from treadle.text.reply import Piece, Reply

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A loaded model. `settings` are the engine flags of `treadle serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = EngineConfig(model=os.fspath(model), **settings)
        folder = find_model(config)
        tokenizer = open_tokenizer(config, folder)
        self._engine = Engine(load_model(config, folder), config)
        self._engine.use_tokenizer(tokenizer.to_json)
        self._frontend = Frontend(folder, tokenizer, self._engine.model.limits, config)
        self._lock = threading.Lock()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: SamplingParams | None = None
    ) -> list[Completion]:
        """Continues one prompt or several, as text or token ids: `n` completions each, in order."""
        prompts = _plain(prompts)
        is_one = isinstance(prompts, str) or any(isinstance(item, int) for item in prompts[:1])
        batch: Sequence[Any] = [prompts] if is_one else [_plain(p) for p in prompts]
        params = params or SamplingParams()
        return self._complete([self._frontend.prepare(prompt, params) for prompt in batch])

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Answers one conversation or several: `n` completions each, in order."""
        is_one = any(isinstance(item, Mapping) for item in messages[:1])
        batch: Sequence[Any] = [messages] if is_one else messages
        chats = [Chat(messages=each, template_kwargs=chat_template_kwargs or {}) for each in batch]
        params = params or SamplingParams()
        return self._complete([self._frontend.prepare_chat(chat, params) for chat in chats])

    def _complete(self, choices: Sequence[Sequence[Reply]]) -> list[Completion]:
        replies = {reply.job.id: reply for each in choices for reply in each}
        wholes = {job_id: Piece() for job_id in replies}
        with self._lock:
            try:
                for reply in replies.values():
                    self._engine.add(reply.job)
                while self._engine.is_busy:
                    for update in self._engine.step():
                        wholes[update.id].extend(replies[update.id].add(update))
                        if wholes[update.id].finish_reason:
                            self._engine.cancel(update.id)
            finally:
                for job_id in replies:
                    self._engine.cancel(job_id)
        return [_completion(reply, wholes[job_id]) for job_id, reply in replies.items()]


def _plain(value: Any) -> Any:
    """Token ids often come as an array or a tensor."""
    return value.tolist() if hasattr(value, "tolist") else value


def _completion(reply: Reply, whole: Piece) -> Completion:
    prompt = reply.job.prompt
    return Completion(
        text=whole.joined("text") if reply.is_chat else whole.text,
        reasoning=whole.joined("reasoning"),
        token_ids=[token.id for token in whole.tokens],
        prompt_token_ids=list(prompt),
        finish_reason=whole.finish_reason or "length",
        logprobs=[_logprob(token.id, token.score) for token in whole.tokens if token.score],
        prompt_logprobs=list(map(_logprob, prompt[1:], whole.prompt_scores)),
    )


def _logprob(token: int, score: Score) -> TokenLogprob:
    return TokenLogprob(token_id=token, logprob=score.logprob, top=dict(score.top))
