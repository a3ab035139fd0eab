"""A model's state before a call, so that the call can be made again from the same start."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any, NoReturn

from torch import Tensor, nn

from jupyter_gpu.fitting.capture import contents
from jupyter_gpu.fitting.capture.anatomy import Anatomy, values_of
from jupyter_gpu.fitting.capture.buffers import Buffers
from jupyter_gpu.fitting.capture.contents import Contents, unchanged
from jupyter_gpu.fitting.utils import host
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.patching import Undo

_BULKY = 1 << 14  # bytes
_PLAIN = frozenset(contents.PLAIN)
OUTSIDE = -1  # in place of a module's position, for a global variable
_training = operator.methodcaller("get", "training")
_requires_grad = operator.attrgetter("requires_grad")


class _Released:
    """Stands for a large tensor attribute that is not kept, since the plain cell would free it."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self._name, self.tensor = name, weakref.ref(tensor)

    def _complain(self, *_: object, **__: object) -> NoReturn:
        raise mark_unrecoverable(
            None,
            f"the forward reads self.{self._name}, which the attempt that ran out of memory has "
            "already overwritten. Start with --micro-batch N.",
        )

    __getattr__ = __getitem__ = __len__ = __mul__ = __rmul__ = __add__ = _complain

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise mark_unrecoverable(
            None, "the forward reads a tensor that it has already overwritten."
        )


class PythonState:
    """Training flags, which weights there are, hooks, and the attributes of custom modules."""

    def __init__(self, root: nn.Module, anatomy: Anatomy) -> None:
        self._root, self._anatomy = root, anatomy
        self._flags = [vars(root).get("training"), *map(_training, anatomy.inner_attributes)]
        self._attributes: list[dict[str, Any]] = []
        self._containers: dict[tuple[int, str], Contents] = {}
        self._hooks = {id(home): home.copy() for home in filter(None, anatomy.hook_homes)}
        self._weights = values_of(anatomy.weight_homes)
        self._present = [weight for weight in self._weights if weight is not None]
        self._trained = list(map(_requires_grad, self._present))
        self._values: list[Any] = []  # of all those attributes
        if anatomy.has_users_code:
            anatomy.look_again(root)
        self._variables = anatomy.variables.values()
        if anatomy.is_custom:
            self._keep_attributes()

    def switches(self) -> tuple[object, ...]:
        """What may turn a part of the forward on or off: flags, and numbers that are zero."""
        plain = [value if type(value) in (bool, str) else value == 0 for value in self._plain]
        hooks = tuple(map(len, self._hooks.values()))
        layers = self._anatomy.switches.of(self._anatomy.builtin_values(self._root))
        absent = (weight is None for weight in self._weights)
        return *self._flags, *absent, *self._trained, *plain, hooks, layers

    @functools.cached_property
    def _plain(self) -> list[Any]:
        return list(compress(self._values, map(_PLAIN.__contains__, map(type, self._values))))

    def numbers(self) -> list[object]:
        """Such as an epoch, with which a part of the forward may begin."""
        found = [x for x in self._plain if type(x) in (int, float)]
        found += [x if type(x) in _PLAIN else None for x in self._variables]
        if self._anatomy.has_users_code:
            found += [x for container in self._containers.values() for x in container.settings()]
            constants = compress(self._values, map(contents.is_constant, map(type, self._values)))
            found += map(contents.setting_of, constants)
            found += self._anatomy.variables.others()
        return [x if x == x else None for x in found]

    def number_places(self) -> list[tuple[Any, Any]]:
        """Where the snapshot has the first of its `numbers`, those that are in no container."""
        homes = ((home, key) for home in self._attributes for key in home)
        places = [(home, key) for home, key in homes if type(home[key]) in (int, float)]
        return places + [(self._variables, index) for index in range(len(self._variables))]

    @contextmanager
    def with_numbers(self, numbers: dict[int, Any]) -> Iterator[None]:
        """Within it, `restore` gives the model these, by their position among the `numbers`."""
        places = self.number_places()
        before = {position: operator.getitem(*places[position]) for position in numbers}

        def put(values: dict[int, Any]) -> None:
            for position, value in values.items():
                operator.setitem(*places[position], value)
            self._values = values_of(self._attributes)

        with Undo(lambda: put(before)):
            put(numbers)
            yield

    def _keep_attributes(self) -> None:
        self._attributes = list(map(dict.copy, self._anatomy.custom_attributes(self._root)))
        for index, key in self._anatomy.containers:
            if contents.is_container(container := self._attributes[index].get(key)):
                self._containers[index, key] = Contents(container)
        for name, value in zip(self._anatomy.variables.names, self._variables, strict=True):
            if contents.is_container(value):
                while (OUTSIDE, name) in self._containers:
                    name += "'"
                self._containers[OUTSIDE, name] = Contents(value)
        self._release_bulky()

    def _release_bulky(self) -> None:
        for index, key in self._anatomy.bulky:
            if isinstance(old := self._attributes[index].get(key), Tensor):
                self._attributes[index][key] = _Released(key, old)
        self._values = values_of(self._attributes)

    def restore(self) -> None:
        everyone = [vars(self._root), *self._anatomy.inner_attributes]
        for attributes, flag in zip(everyone, self._flags, strict=True):
            if flag is not None:
                attributes["training"] = flag
        for now, then in self._differing().values():
            for key in now.keys() - then.keys() - {"forward"}:
                del now[key]
            now.update({k: _alive(v) for k, v in then.items() if k != "forward"})
        for container in self._containers.values():
            container.restore()
        self._anatomy.variables.assign(self._variables)
        self._restore_weights()
        self._restore_hooks()

    def _restore_hooks(self) -> None:
        """A forward may install hooks on its first run, and the user may add some after it."""
        homes = self._anatomy.hook_homes
        for home in homes if self._hooks else filter(None, homes):
            then = self._hooks.get(id(home), {})
            if (home or then) and not unchanged(home, then):
                home.clear()
                home.update(then)

    def _restore_weights(self) -> None:
        """Which ones there are, as functional_call swaps them, and which of them are frozen."""
        homes = self._anatomy.weight_homes
        now = values_of(homes)
        if len(now) == len(self._weights) and not unchanged(now, self._weights):
            places = [(home, key) for home in homes for key in home]
            for (home, key), weight in zip(places, self._weights, strict=True):
                home[key] = weight
        weights = self._present
        if list(map(_requires_grad, weights)) != self._trained:
            for weight, trained in zip(weights, self._trained, strict=True):
                if weight.requires_grad is not trained and weight.is_leaf:
                    weight.requires_grad_(trained)

    def _differing(self) -> dict[int, tuple[dict[str, Any], dict[str, Any]]]:
        """The attributes now and then of each custom module that has changed, by position."""
        homes = self._anatomy.custom_attributes(self._root)
        if unchanged(values_of(homes), self._values):
            return {}
        pairs = enumerate(zip(homes, self._attributes, strict=False))
        return {index: pair for index, pair in pairs if not unchanged(*pair)}

    def changes(self) -> dict[tuple[int, str], Any]:
        """The new value of each attribute that was set, or container that was filled, since."""
        found: dict[tuple[int, str], Any] = {}
        if not self._attributes:
            return found
        for index, (new, old) in self._differing().items():
            for key, value in new.items():
                if key != "forward" and (key not in old or _alive(old[key]) is not value):
                    found[index, key] = value
        variables = self._anatomy.variables
        for name, now, then in zip(
            variables.names, variables.values(), self._variables, strict=False
        ):
            if now is not then:
                found[OUTSIDE, name] = now
        for place, container in self._containers.items():
            if changed := container.changed():
                found.setdefault(place, changed)
        return found

    def learn(self, changes: dict[tuple[int, str], Any]) -> None:
        """After a call: notes what later snapshots must copy, and what they must not hold."""
        anatomy = self._anatomy
        for place, value in changes.items():
            if place[0] == OUTSIDE:
                continue
            if isinstance(value, Tensor) and host.is_dense(value) and value.nbytes > _BULKY:
                anatomy.bulky.add(place)
            elif contents.is_container(value) and place not in anatomy.containers:
                anatomy.containers.append(place)
        self._release_bulky()


class Snapshot(PythonState):
    """That state, and the values of the buffers."""

    def __init__(self, root: nn.Module, anatomy: Anatomy, thorough: bool = False) -> None:
        """With `thorough`, large buffers are copied too, to learn whether they change."""
        super().__init__(root, anatomy)
        self.buffers = Buffers(anatomy, self._flags, thorough)

    def restore(self) -> None:
        super().restore()
        self.buffers.restore()


def _alive(value: Any) -> Any:
    if type(value) is _Released and (tensor := value.tensor()) is not None:
        return tensor
    return value
