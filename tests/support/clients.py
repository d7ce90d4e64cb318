"""The same question in each protocol, asked through its own SDK, with the answer in one form."""

import functools
import json
from typing import NamedTuple

import anthropic
import httpx
import ollama
import openai

from tests.support.servers import NO_TLS, sdk_client


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    generated: int


@functools.cache
def anthropic_client(url, key="none"):
    http = anthropic.DefaultHttpxClient(verify=NO_TLS)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=http)


@functools.cache
def ollama_client(url, key="none"):
    return ollama.Client(url, headers={"authorization": f"Bearer {key}"}, verify=NO_TLS)


def _chat(url, model, question, most, stream, key):
    request = {"model": model, "messages": _user(question), "max_tokens": most, "temperature": 0}
    create = sdk_client(url, key).chat.completions.create
    if not stream:
        reply = create(**request)
        text, usage = reply.choices[0].message.content, reply.usage
    else:
        *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
        text, usage = "".join(chunk.choices[0].delta.content for chunk in chunks), last.usage
    return Answer(text, usage.prompt_tokens, usage.completion_tokens)


def _responses(url, model, question, most, stream, key):
    request = {"model": model, "input": question, "max_output_tokens": most, "temperature": 0}
    reply = sdk_client(url, key).responses.create(**request, stream=stream)
    if not stream:
        return Answer(reply.output_text, reply.usage.input_tokens, reply.usage.output_tokens)
    *events, last = reply
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    return Answer(text, last.response.usage.input_tokens, last.response.usage.output_tokens)


def _anthropic(url, model, question, most, stream, key):
    request = {"model": model, "messages": _user(question), "max_tokens": most}
    request["extra_body"] = {"temperature": 0}
    messages = anthropic_client(url, key).messages
    if not stream:
        reply = messages.create(**request)
    else:
        with messages.stream(**request) as events:
            reply = events.get_final_message()
    prompt = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return Answer(reply.content[0].text, prompt, reply.usage.output_tokens)


def _ollama(url, model, question, most, stream, key):
    options = {"num_predict": most, "temperature": 0}
    reply = ollama_client(url, key).chat(model, _user(question), options=options, stream=stream)
    chunks = list(reply) if stream else [reply]
    text = "".join(chunk.message.content for chunk in chunks)
    return Answer(text, chunks[-1].prompt_eval_count, chunks[-1].eval_count)


def _infill(url, model, question, most, stream, key):
    """It has no SDK, and its prompt is not a chat's."""
    body = {"input_prefix": question, "input_suffix": "", "n_predict": most, "temperature": 0}
    request = {"json": {**body, "stream": stream}, "headers": {"authorization": f"Bearer {key}"}}
    with httpx.stream("POST", f"{url}/infill", **request, timeout=120, verify=NO_TLS) as response:
        lines = response.iter_lines()
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]
    if error := chunks[-1].get("error"):
        raise httpx.HTTPStatusError(json.dumps(error), request=response.request, response=response)
    text = "".join(chunk["content"] for chunk in chunks)
    return Answer(text, chunks[-1]["tokens_evaluated"], chunks[-1]["tokens_predicted"])


CHATS = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "ollama": _ollama}
PROTOCOLS = {**CHATS, "infill": _infill}
ERRORS = (openai.APIError, anthropic.APIError, ollama.ResponseError, httpx.HTTPStatusError)


def ask(protocol, url, question="hi", most=20, stream=False, key="none", model="tiny"):
    return PROTOCOLS[protocol](url, model, question, most, stream, key)


def status_of(error):
    return getattr(error, "status_code", None) or error.response.status_code


def _user(text):
    return [{"role": "user", "content": text}]
