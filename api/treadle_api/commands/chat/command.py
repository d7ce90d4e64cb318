"""The `treadle chat` command. `treadle --help` imports this, so the rest is imported on use."""

import argparse
import os
import shlex
import sys
from contextlib import ExitStack

from treadle import TreadleError
from treadle_api.flags.engine import add_engine_flags
from treadle_api.flags.environment import client_key

_EPILOG = """\
In a chat, /clear forgets the conversation, Ctrl-C stops a reply, and Ctrl-D or
/exit leaves. End a line with \\ to go on in the next.

examples:
  treadle chat HuggingFaceTB/SmolLM2-360M-Instruct --load-in-low-bit sym_int4
  treadle chat --url http://127.0.0.1:8000 --quick "What is a treadle?"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument(
        "checkpoint",
        nargs="?",
        metavar="MODEL",
        help="start a server for this model; flags of `treadle serve` may follow it",
    )
    add_engine_flags(parser, "--hf-token")
    server = parser.add_argument_group("a running server")
    server.add_argument("--url", help="talk to this OpenAI-compatible server instead")
    server.add_argument("--api-key", metavar="KEY", help="its key; or set TREADLE_API_KEY")
    server.add_argument("--model-name", metavar="NAME", help="by default, its first model")
    chat = parser.add_argument_group("the conversation")
    chat.add_argument("--system-prompt", metavar="TEXT", help="by default, the model's own")
    chat.add_argument("--temperature", type=float, metavar="T", help="by default, the model's own")
    chat.add_argument("--max-tokens", type=int, metavar="N", help="the most tokens in a reply")
    chat.add_argument("--quick", metavar="MESSAGE", help="answer this one message, and exit")


def run(args: argparse.Namespace, serve_flags: list[str]) -> int:
    if args.url and serve_flags:
        raise TreadleError(f"--url starts no server, so it cannot take {shlex.join(serve_flags)}")
    if bool(args.url) == bool(args.checkpoint):
        raise TreadleError("Give either a MODEL to serve or the --url of a running server.")

    from treadle_api.commands.bench.server import running_server, treadle_command
    from treadle_api.commands.chat.client import ChatClient
    from treadle_api.commands.chat.terminal import Conversation, converse

    with ExitStack() as stack:
        url = args.url
        if not url:
            print(f"Loading {args.checkpoint}; the first time, it may download.", file=sys.stderr)
            token = getattr(args, "hf_token", None)
            server = running_server(treadle_command(args.checkpoint, serve_flags), token)
            url = stack.enter_context(server).url
        key = client_key(args.api_key, os.environ)
        given = {"temperature": args.temperature, "max_tokens": args.max_tokens}
        settings = {name: value for name, value in given.items() if value is not None}
        client = ChatClient(url, key, args.model_name, settings, is_own=not args.url)
        stack.callback(client.close)
        conversation = Conversation(client, args.system_prompt)
        if args.quick is None:
            return converse(conversation)
        conversation.ask(args.quick)
    return 0
