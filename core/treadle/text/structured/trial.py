"""A program that compiles the grammar on each line of its input, and prints what is wrong.

llguidance overflows its stack on a long chain of references, and takes minutes over some regexes.
So a new grammar is tried here, where neither can hurt the server. It imports nothing of Treadle's,
in order to start quickly.
"""

import json
import os
import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_LIMITS = {resource.RLIMIT_CPU: 5, resource.RLIMIT_AS: 4 << 30, resource.RLIMIT_CORE: 0}
_STACK_BYTES = 4 << 20  # half of the engine's


def _problem(grammar: str, tokenizer: LLTokenizer) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    if matcher.is_error():
        return matcher.get_error()
    if warnings := matcher.get_grammar_warnings():  # some of the grammar would be ignored
        return warnings[0]
    matcher.compute_bitmask()
    return f"no text can match it: {matcher.get_error()}" if matcher.is_error() else ""


def _answer_each_line() -> None:
    tokenizer = LLTokenizer("byte")
    # Nobody reads the errors until the end, and enough panics would fill their pipe.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    for line in sys.stdin:
        try:
            problem = _problem(json.loads(line), tokenizer)
        except BaseException as error:  # which a panic in Rust is
            problem = repr(error)
        print(json.dumps(problem), flush=True)


if __name__ == "__main__":
    for kind, most in _LIMITS.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_each_line).start()
