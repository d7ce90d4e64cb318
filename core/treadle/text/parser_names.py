"""What --tool-call-parser and --reasoning-parser take. The formats have vLLM's names."""

TOOL_CALL_PARSERS = ("auto", "none", "hermes", "llama3_json", "mistral")
REASONING_PARSERS = ("auto", "none", "deepseek_r1", "qwen3", "mistral")
