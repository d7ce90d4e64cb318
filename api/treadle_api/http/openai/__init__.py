"""OpenAI's protocol: chat and text completions, and Responses."""
