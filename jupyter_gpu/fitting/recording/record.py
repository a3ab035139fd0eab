"""The recorded operators, and the program that computes some of their results."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from jupyter_gpu.fitting.programs import Buffer, Op, Program, View
from jupyter_gpu.fitting.recording.forms import Form
from jupyter_gpu.fitting.utils import cards

_numbers = itertools.count(1)


@dataclass(eq=False)
class Value:
    """What one storage holds after one operator: its data, or the node that can compute that."""

    nbytes: int
    storage: torch.UntypedStorage | None = None  # with the data
    node: Node | None = None
    index: int = 0  # among the node's results
    home: weakref.ref[torch.UntypedStorage] | None = None  # the pending storage that stands for it
    replaces_data: bool = False  # whether that storage still has what it held before

    @property
    def is_private(self) -> bool:
        """To make it whole, its operator would have to run whole."""
        return self.node is not None and self.node.form.is_private(self.index)

    def before(self, number: int) -> Value | None:
        """What its storage held ahead of the node of that number. None if it was made later."""
        value = self
        while (node := value.node) and node.number >= number:
            if value.index >= len(node.form.written):
                return None
            value, _ = node.ins[node.form.written[value.index]]
        return value

    def order(self) -> tuple[int, int]:
        return self.node.number if self.node else -1, self.index


@dataclass(eq=False, slots=True)
class Node:
    """One call. Nothing refers to it but its results, so it goes once they are dead or computed."""

    form: Form
    ins: list[tuple[Value, View]]
    line: tuple[CodeType, int] | None  # that called it
    number: int = field(default_factory=_numbers.__next__)
    selected_from: Any = None  # see selections.py


class Request:
    """The nodes that some values depend on."""

    def __init__(self, targets: Iterable[Value]) -> None:
        self.targets = list(targets)
        self.nodes = _ancestors(self.targets)
        if cards.are_several():
            self.nodes = _card_by_card(self.nodes)
        self.given: list[tuple[Value, View]] = []  # the data that the nodes read
        self._positions = {node: position for position, node in enumerate(self.nodes)}
        self._given: dict[tuple[Value, View], int] = {}
        # In the order of the nodes, so that the same step finds its plan again.
        self.targets = sorted({value for value in self.targets if value.node}, key=self._place_of)
        self._wiring = [self._wire(node) for node in self.nodes]

    def _wire(self, node: Node) -> tuple[tuple[int | tuple[int, int], View], ...]:
        """Each operand is a position in `given`, or a node's position with that of its result."""
        found: list[tuple[int | tuple[int, int], View]] = []
        for index, (value, view) in enumerate(node.ins):
            if value.node:
                found.append(((self._positions[value.node], value.index), view))
                continue
            if index in node.form.written:
                key = value, View.flat(value.nbytes, view.dtype)
            else:
                # The offset stays outside, so that each slice of a data set gives the same program.
                key, view = (value, view), view._replace(offset=0)
            if key not in self._given:
                self._given[key] = len(self.given)
                self.given.append(key)
            found.append((self._given[key], view))
        return tuple(found)

    def shares(self) -> dict[torch.device, float]:
        """How the bytes that the nodes make are spread over the cards."""
        made: Counter[torch.device] = Counter()
        if cards.are_several():
            for node in self.nodes:
                for layout, device in zip(node.form.layouts, node.form.devices, strict=True):
                    made[device] += layout.extent if device.type == "cuda" else 0
        total = made.total()
        return {card: size / total for card, size in made.items() if size} or {cards.current(): 1}

    def key(self) -> Hashable:
        """Requests with the same key have the same program."""
        forms = tuple(node.form for node in self.nodes)
        sizes = tuple(view.size for _, view in self.given)
        return forms, tuple(self._wiring), sizes, tuple(map(self._place_of, self.targets))

    def _place_of(self, value: Value) -> tuple[int, int]:
        assert value.node
        return self._positions[value.node], value.index

    def program(self) -> tuple[Program, list[Buffer], list[Buffer]]:
        """With the buffers for `given` and for `targets`."""
        given = [
            Buffer(view._replace(offset=0), view.extent, value.storage.device)
            for value, view in self.given
            if value.storage is not None
        ]
        ops: list[Op] = []
        for position, (node, wiring) in enumerate(zip(self.nodes, self._wiring, strict=True)):
            form = node.form
            ins = [
                (given[place] if isinstance(place, int) else ops[place[0]].outs[place[1]], view)
                for place, view in wiring
            ]
            bases = [ins[index][0] for index in form.written]
            outs = [Buffer(base.layout, base.nbytes, base.device) for base in bases]
            outs += map(Buffer, form.layouts, form.nbytes, form.devices)
            ops.append(Op(form.call, ins, outs, form.axes, form.written, form.is_linear, position))
            ops[-1].workspace = form.workspace
        targets = [
            ops[position].outs[index] for position, index in map(self._place_of, self.targets)
        ]
        return Program(ops, dict.fromkeys(targets)), given, targets


def _ancestors(values: list[Value]) -> list[Node]:
    """In the order of their calls."""
    waiting = list({value.node for value in values if value.node})
    found = set(waiting)
    while waiting:
        for value, _ in waiting.pop().ins:
            if value.node and value.node not in found:
                found.add(value.node)
                waiting.append(value.node)
    return sorted(found, key=lambda node: node.number)


def _card_by_card(nodes: list[Node]) -> list[Node]:
    """The same order in every step, however DataParallel's threads have taken turns.

    A node's rank is its card, after the number of times that its data has changed cards.
    """
    ranks: dict[Node, tuple[int, int]] = {}
    for node in nodes:
        earlier = [ranks[value.node] for value, _ in node.ins if value.node]
        card = node.form.card
        changes = max((count + (other != card) for count, other in earlier), default=0)
        ranks[node] = changes, card
    return sorted(nodes, key=ranks.__getitem__)
