"""For any order and delay of events, merging ranks and naming deadlocks give the same verdict."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

from tests.world.simulation import DEADLINE, Script, Step, finishers, run

SECONDS = st.sampled_from([0, 0.1, 0.3, 1.9, 2.2, 3.3, 7])
DELAYS = st.lists(st.sampled_from([0, 0, 0.2, 1, 2.6, 4]), min_size=1, max_size=3).map(tuple)
EXCUSES = ["skip", "xfail", "known"]


def seeded(test):
    quiet = settings(
        max_examples=500, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return seed(0)(quiet(test))


@st.composite
def sound_worlds(draw):
    """Scripts in which every collective is matched, so that all ranks finish."""
    size = draw(st.integers(2, 4))
    ranks = st.integers(0, size - 1)
    steps = [[] for _ in range(size)]
    for number in range(draw(st.integers(0, 7))):
        kind = draw(st.sampled_from(["work", "pause", "collective", "collective", "thread"]))
        if kind in ("work", "pause"):
            steps[draw(ranks)].append(Step(kind, draw(SECONDS)))
        elif kind == "collective":
            group = tuple(sorted(draw(st.sets(ranks, min_size=2))))
            step = Step(kind, draw(st.sampled_from([0, 0.1, 1])), group)
            for rank in group:
                steps[rank].append(step)
        else:
            late, waiting = draw(st.permutations(range(size)))[:2]
            group = (late, waiting, *[late] * (number + 1))  # a group of its own
            steps[late].append(Step("thread", draw(SECONDS), group))
            steps[waiting].append(Step("collective", 0, group))
            # Both main threads may then wait, each in a collective that the other has not entered.
            for rank in (late, waiting) if draw(st.booleans()) else ():
                steps[rank].append(Step("collective", 0, (late, waiting)))
    return [Script(tuple(each), "pass", draw(SECONDS), delays=draw(DELAYS)) for each in steps]


@st.composite
def worlds_with_endings(draw, endings):
    """Some ranks leave early, which may leave others waiting for them."""
    scripts = []
    for script in draw(sound_worlds()):
        ending = draw(st.sampled_from(endings))
        length = len(script.steps)
        kept = length if ending in ("pass", "xpass") else draw(st.integers(0, length))
        scripts.append(replace(script, steps=script.steps[:kept], ending=ending))
    return scripts


@seeded
@given(sound_worlds())
def test_ranks_that_would_all_finish_pass(request, scripts):
    outcome = run(request.node, scripts)
    assert outcome.verdict == "passed", outcome.text


@seeded
@given(worlds_with_endings(["pass", "xpass", "fail", "fail", "crash", *EXCUSES]))
def test_a_real_failure_fails_the_test(request, scripts):
    assume(any(scripts[rank].ending in ("fail", "crash") for rank in finishers(scripts)))
    outcome = run(request.node, scripts)
    assert outcome.verdict == "failed"
    assert outcome.text.strip().startswith(("fail on rank", "rank")), outcome.text


@seeded
@given(worlds_with_endings(["pass", *EXCUSES]), st.data())
def test_a_failure_in_teardown_fails_the_test(request, scripts, data):
    assume(finishers(scripts))
    rank = data.draw(st.sampled_from(sorted(finishers(scripts))))
    scripts[rank] = replace(scripts[rank], teardown_fails=True)
    assert run(request.node, scripts).verdict == "failed"


@seeded
@given(worlds_with_endings(["pass", "xpass", *EXCUSES]))
def test_skips_and_expected_failures_are_no_deadlock_and_no_failure(request, scripts):
    endings = {scripts[rank].ending for rank in finishers(scripts)}
    assume(endings.intersection(EXCUSES))
    outcome = run(request.node, scripts)
    expected = {"known", "xfailed"} if endings & {"known", "xfail"} else {"skipped"}
    assert outcome.verdict in expected, outcome.text
    assert outcome.seconds < DEADLINE


@seeded
@given(sound_worlds(), st.data())
def test_a_one_sided_collective_is_named_before_the_deadline(request, scripts, data):
    rank = data.draw(st.integers(0, len(scripts) - 1))
    steps = list(scripts[rank].steps)
    alone = Step("collective", 0, (*range(len(scripts)), *[0] * 20))  # a group of its own
    steps.insert(data.draw(st.integers(0, len(steps))), alone)
    scripts[rank] = replace(scripts[rank], steps=tuple(steps))
    outcome = run(request.node, scripts)
    assert (outcome.verdict, outcome.text.split()[0]) == ("failed", "deadlock:")


@pytest.mark.parametrize("excuse", EXCUSES)
@pytest.mark.parametrize(
    ("others", "first_word"),
    [
        ([Script((Step("collective", 0, (1, 2)),)), Script()], "deadlock:"),
        ([Script((Step("collective", 0, (0, 1, 2)),)), Script()], "deadlock:"),
        ([Script((Step("work", 2 * DEADLINE),))], "timed"),
        ([Script(teardown_seconds=2 * DEADLINE)], "timed"),
    ],
)
def test_a_rank_that_left_hides_no_hang_of_the_others(request, excuse, others, first_word):
    outcome = run(request.node, [Script(ending=excuse), *others])
    assert outcome.verdict == "failed"
    assert f"\n{first_word} " in f"\n{outcome.text}"


def test_a_slow_collective_that_all_have_entered_is_no_deadlock(request):
    script = Script((Step("collective", 7, (0, 1)),))
    assert run(request.node, [script, script]).verdict == "passed"


@pytest.mark.parametrize("delays", [(0, 1), (1, 0)])
def test_of_two_failures_the_same_one_leads_whichever_comes_first(request, delays):
    scripts = [Script(ending="fail", delays=(delay,)) for delay in delays]
    assert run(request.node, scripts).text.strip().startswith("fail on rank 0")
