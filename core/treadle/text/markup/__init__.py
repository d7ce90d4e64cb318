"""How models mark their thinking and their tool calls, and the parser that takes them apart."""
