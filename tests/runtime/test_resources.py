import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import Refused
from pipeline.runtime.cluster.resources import READER_CPUS, Node, plan_resources


def plan(shapes, workers="auto", device="auto", most=1000):
    nodes = [Node(str(index), "", cpus, gpus) for index, (cpus, gpus) in enumerate(shapes)]
    return plan_resources(nodes, workers, device, "auto", most)


@pytest.mark.parametrize(
    ("shapes", "options", "expected"),
    [
        ([(2, 0)], {}, (2, 1, False)),
        ([(2, 0)], {"workers": 1}, (1, 2, False)),
        ([(16, 0)], {}, (8, 2, False)),
        ([(64, 0)], {}, (16, 4, False)),
        ([(16, 0)], {"most": 1}, (1, 16, False)),
        ([(0, 0), (8, 0), (8, 0)], {"workers": 3}, (3, 4, False)),
        ([(4, 0), (32, 4), (32, 4)], {}, (8, 8, True)),
        ([(32, 4)], {"workers": 1}, (1, 8, True)),
        ([(8, 2)], {"device": "cpu"}, (8, 1, False)),
    ],
)
def test_workers_share_the_cores_and_take_one_gpu_each(shapes, options, expected):
    made = plan(shapes, **options)
    assert (made.workers, made.threads, made.gpu) == expected


def test_a_plan_shrinks_to_the_nodes_that_are_left_and_never_leaves_its_gpus():
    head, gpus = Node("head", "", 4, 0), Node("gpus", "", 32, 4)
    made = plan([(4, 0), (32, 4), (32, 4)])
    assert not made.fits([head, gpus])
    smaller = made.within([head, gpus])
    assert (smaller.workers, smaller.gpu, smaller.fits([head, gpus])) == (4, True, True)
    assert made.within([head]) is None


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 64), st.integers(0, 8)), min_size=1, max_size=5), st.integers(1, 40))
def test_a_plan_that_is_not_refused_can_be_placed_with_room_for_a_reader(shapes, workers):
    try:
        made = plan(shapes, workers)
    except Refused:
        gpus = any(gpus for _, gpus in shapes)
        assert workers > sum(min(cpus, own) if gpus else cpus for cpus, own in shapes)
        return
    free = [list(shape) for shape in shapes]
    for _ in range(workers):
        node = next(each for each in free if each[0] >= made.threads and each[1] >= made.gpu)
        node[0] -= made.cpus
        node[1] -= made.gpu
    assert max(cpus for cpus, _ in free) >= READER_CPUS
