import math

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_zero3.bisect.search import Search

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@st.composite
def histories(draw):
    """Parents by node, with merges. -1 is the good end, and the last node merges all heads."""
    size = draw(st.integers(0, 40))
    parents = {
        node: sorted(
            draw(st.sets(st.integers(max(node - 6, -1), node - 1), min_size=1, max_size=2))
        )
        for node in range(size)
    }
    heads = set(parents) - {parent for each in parents.values() for parent in each}
    return {**parents, size: sorted(heads) or [-1]}


def descendants(parents, first):
    found = {first}
    for node, each in parents.items():
        if found & set(each):
            found.add(node)
    return found


def solve(search, changed, unknown=()):
    probes = []
    while (node := search.pick()) is not None:
        assert node not in probes
        probes.append(node)
        search.record(node, None if node in unknown else node in changed)
        assert min(changed) in search.suspects
    return probes


@seeded
@given(histories(), st.data())
def test_it_is_never_wrong_and_leaves_only_what_unknowns_hide(parents, data):
    nodes = st.sampled_from(list(parents))
    culprit, unknown = data.draw(nodes), data.draw(st.sets(nodes))
    search = Search(parents)
    solve(search, descendants(parents, culprit), unknown)
    assert culprit in search.suspects
    assert set(search.suspects[:-1]) <= unknown


@seeded
@given(histories(), st.data())
def test_with_merges_and_no_unknowns_it_is_exact_and_logarithmic(parents, data):
    culprit = data.draw(st.sampled_from(list(parents)))
    search = Search(parents)
    probes = solve(search, descendants(parents, culprit))
    assert search.suspects == [culprit]
    # With two parents at most, some node splits the suspects no worse than 1:2. The last node
    # may have more, and each of those can cost a probe.
    extra = len(parents[max(parents)])
    assert len(probes) <= math.log(len(parents), 1.5) + extra


@seeded
@given(st.integers(1, 2000), st.data())
def test_on_a_line_it_takes_no_more_steps_than_it_announced(size, data):
    culprit = data.draw(st.integers(0, size - 1))
    search = Search.over_line(range(size))
    announced = search.steps_left
    assert len(solve(search, range(culprit, size))) <= announced == math.ceil(math.log2(size))
    assert search.suspects == [culprit]


def test_a_long_run_of_unknowns_beside_the_answer_is_not_walked_through():
    for culprit in (50, 950):
        search = Search.over_line(range(1000))
        assert len(solve(search, range(culprit, 1000), unknown=range(100, 900))) <= 20
        assert search.suspects == [culprit]
