import json

import openai
import pytest

from tests.support.chat_models import WEATHER, acting_server
from tests.support.servers import sdk_client
from treadle_api.http.errors import StatusError
from treadle_api.http.openai.responses.store import ResponseStore

TOOLS = [{"type": "function", **WEATHER}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
QUESTION = {"role": "user", "content": "hi"}


def create(actor, **request):
    return actor.client.responses.create(model="tiny", tools=TOOLS, **request)


def test_a_chain_gives_the_prompt_that_the_whole_conversation_does(actor):
    actor.engine.line = f"<think>Hm.</think>\n\nWait.{CALL}"
    *_, last = create(actor, input="hi", instructions="Only this once.", stream=True)
    first = last.response
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "sun"}
    actor.engine.line = "Sunny."
    second = create(actor, input=[result], previous_response_id=first.id)
    assert second.previous_response_id == first.id
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    create(actor, input=[QUESTION, *references, result, *second.output, QUESTION])
    by_reference = actor.engine.job.prompt
    actor.client.responses.delete(first.id)  # the second does not need it
    create(actor, input="hi", previous_response_id=second.id)
    chained = actor.engine.job.prompt
    create(actor, input=[QUESTION, *first.output, result, *second.output, QUESTION])
    assert chained == by_reference == actor.engine.job.prompt


def test_a_response_can_be_fetched_until_it_is_deleted(actor):
    kept, responses = create(actor, input="hi"), actor.client.responses
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for id in (kept.id, create(actor, input="hi", store=False).id):
        for attempt in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(id)
        with pytest.raises(openai.BadRequestError, match="never stored") as caught:
            create(actor, input="hi", previous_response_id=id)
        assert caught.value.code == "previous_response_not_found"


def test_a_response_is_found_only_with_the_key_that_made_it():
    with acting_server(api_keys=("mine", "theirs")) as server:
        mine, theirs = (sdk_client(server.url, key).responses for key in ("mine", "theirs"))
        kept = mine.create(model="tiny", input="hi")
        for attempt in (theirs.retrieve, theirs.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(kept.id)
        reference = {"type": "item_reference", "id": kept.output[0].id}
        for request in ({"input": "hi", "previous_response_id": kept.id}, {"input": [reference]}):
            assert mine.create(model="tiny", **request).output_text == "ok"
            with pytest.raises(openai.BadRequestError, match="never stored"):
                theirs.create(model="tiny", **request)
        without_v1 = server.http.get(f"/responses/{kept.id}", headers={"x-api-key": "mine"})
        assert without_v1.json()["id"] == kept.id


def test_the_store_is_bounded_in_count_bytes_and_age():
    def kept():
        found = []
        for id in "abcdef":
            try:
                found.append(json.loads(store.response(b"", id))["id"])
            except StatusError:
                continue
        return "".join(found)

    now = [0]
    store = ResponseStore(max_bytes=3000, max_responses=3, clock=lambda: now[0])
    for id in "abcd":
        store.add(b"", b"[]", {"id": id})
    assert kept() == "bcd"
    now[0] = 3600
    store.add(b"", b" " * 1900, {"id": "e"})
    store.add(b"", b" " * 3000, {"id": "f"})
    assert kept() == "de"
    now[0] = 24 * 3600 + 1
    assert kept() == "e"
