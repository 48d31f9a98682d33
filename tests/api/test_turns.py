import asyncio
from functools import partial

from lorakeet.api.turns import EVENTS_AT_ONCE, Turns


def test_streams_go_in_order_and_let_other_work_in():
    async def scenario():
        turns, order = Turns(), []
        for line in range(2):  # a line that has emptied starts again
            for stream in range(100):
                turns.join(partial(order.append, (line, stream)))
            asyncio.get_running_loop().call_soon(order.append, "a new request")
            for _ in range(100):
                await asyncio.sleep(0)
        return order

    order = asyncio.run(scenario())
    assert order.index("a new request") == EVENTS_AT_ONCE
    assert [each for each in order if each != "a new request"] == [divmod(number, 100) for number in range(200)]
