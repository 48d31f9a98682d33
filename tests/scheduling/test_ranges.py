from hypothesis import given
from hypothesis import strategies as st

from lorakeet.scheduling.ranges import RangeAllocator


@given(st.lists(st.integers(-20, 20)))
def test_ranges_never_overlap_and_gaps_join(operations):
    allocator, taken = RangeAllocator(5, 69), []
    for operation in operations:
        if operation <= 0:
            if taken:
                allocator.give_back(taken.pop(operation % len(taken)))
            continue
        used = {byte for each in taken for byte in each}
        fits = (range(at, at + operation) for at in range(5, 70 - operation))
        lowest = next((fit for fit in fits if used.isdisjoint(fit)), None)
        assert allocator.take(operation) == lowest
        taken += [lowest] if lowest else []
