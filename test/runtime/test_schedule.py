"""The schedule of a backward, for any tree of calls."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_flat import BackwardPrefetch
from fsdp_flat._runtime.schedule import Schedule, ScheduledCall, Step

#: A call is the numbers of its handles, and the calls inside it.
HANDLES = st.lists(st.integers(0, 5), max_size=2, unique=True)
CALLS = st.recursive(st.tuples(HANDLES, st.just([])), lambda inner: st.tuples(HANDLES, st.lists(inner)))


class Handle:
    def __init__(self, lookahead):
        self.lookahead = lookahead


@settings(deadline=None, derandomize=True, database=None)
@given(CALLS, st.sampled_from([None, *BackwardPrefetch]), st.integers(0, 3), st.sets(st.integers(0, 5)))
def test_each_gradient_is_reduced_once_after_its_last_use_and_each_prefetch_is_used(
    tree, prefetch, lookahead, frozen
):
    schedule, handles = Schedule(), [Handle(lookahead) for _ in range(6)]

    def record(numbers, inner):
        needed, trained = ([handles[n] for n in numbers if n not in left_out] for left_out in ((), frozen))
        call = schedule.begin(ScheduledCall(SimpleNamespace(backward_prefetch=prefetch), needed, trained))
        for each in inner:
            record(*each)
        schedule.end(call)

    record(*tree)
    awake, ahead, reduced = set(), set(), []
    for at in reversed(range(len(schedule.events))):
        for step, call in schedule.backward_steps(at):
            if step is Step.PREFETCH:
                ahead.add(call)
                assert prefetch is not None
                assert len(ahead) <= lookahead
            elif step is Step.WAKE:
                assert not set(call.trained) & set(reduced)
                awake.add(call)
                ahead.discard(call)
            else:
                assert (call in awake) == bool(call.trained)
                awake.discard(call)
                assert not any(set(each.trained) & set(call.reduces) for each in awake)
                reduced += call.reduces
    assert not awake | ahead
    assert sorted(map(id, reduced)) == sorted({id(each) for call in schedule.events for each in call.trained})
