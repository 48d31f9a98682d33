import asyncio
from functools import partial

from lorakeet.api.turns import EVENTS_AT_ONCE, Turns


def test_streams_go_once_and_in_order_and_let_other_work_in():
    async def scenario():
        turns, order = Turns(), []
        for line in range(2):  # a line that has emptied starts again
            for stream in range(100):
                wake = partial(order.append, (line, stream))
                for _ in range(1 + stream % 3):  # its choices
                    turns.join(wake)
            asyncio.get_running_loop().call_soon(order.append, "a new request")
            for _ in range(100):
                await asyncio.sleep(0)
        return order

    order = asyncio.run(scenario())
    assert order.index("a new request") == EVENTS_AT_ONCE
    assert [each for each in order if each != "a new request"] == [divmod(number, 100) for number in range(200)]


def test_a_stream_of_many_choices_is_not_woken_for_nothing(server):
    body = {"model": "base", "prompt": "a", "max_tokens": 30, "n": 100, "ignore_eos": True, "stream": True}
    text = server.http.post("/v1/completions", json=body).text
    assert text.count('"finish_reason":"length"') == 100
    assert "\n: keep-alive" not in text
