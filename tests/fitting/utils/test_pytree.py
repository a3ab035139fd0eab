"""Arguments and results are taken apart into tensors, and put together as they were."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import pytest
import torch

from jupyter_gpu.fitting.utils import pytree

Pair = namedtuple("Pair", "x name")


@dataclass(frozen=True, slots=True)
class Record:
    x: object
    name: str


CONTAINERS = {
    "tuple": lambda x: (x, "a"),
    "namedtuple": lambda x: Pair(x, "a"),
    "dataclass": lambda x: Record(x, "a"),
    "ordered": lambda x: OrderedDict(z=None, a=[x]),
    "default": lambda x: defaultdict(list, a={"deep": x}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_structure_is_built_again_around_other_leaves(name):
    make, x = CONTAINERS[name], torch.ones(2)
    tree = pytree.Tree(make(x))
    assert len(tree.leaves) == 1 and tree.leaves[0] is x
    built = pytree.build(tree.spec, ["other"])
    assert built == make("other") and type(built) is type(make(x))


def test_a_tensor_that_is_given_twice_is_one_leaf_and_a_list_of_numbers_is_one_too():
    x, lengths = torch.ones(2), [3, 1]
    tree = pytree.Tree((x, {"labels": x, "lengths": lengths}))
    assert list(map(id, tree.leaves)) == [id(x), id(lengths)]


def test_restore_refills_the_callers_own_containers():
    x = torch.ones(2)
    batch = {"inputs": (inputs := [x]), "labels": x}
    tree = pytree.Tree(batch)
    batch.pop("labels"), inputs.clear()
    tree.restore()
    assert list(batch) == ["inputs", "labels"] and batch["inputs"] is inputs and inputs[0] is x


def test_an_outline_knows_of_numbers_only_whether_they_are_switches():
    def outline(number):
        return pytree.outline(pytree.Tree({"x": torch.ones(1), "share": number}).spec)

    assert outline(0.3) == outline(0.7)
    assert len({outline(0), outline(0.3), outline(1)}) == 3
