"""The server's own settings. The engine's are in `treadle.config`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_names: tuple[str, ...]  # replies carry the first
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    root_path: str = ""
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    log_level: str = "info"
    log_requests: bool = True  # a line for each, without its text
    log_prompts: bool = False
    log_stats: bool = True
    max_logprobs: int = 20
    max_body_size: int = 32_000_000
    max_queued_requests: int = 1024
    shutdown_timeout: float = 30
    stall_timeout: float = 120  # an engine that makes no progress for this long is restarted
    keep_alive_interval: float = 10
