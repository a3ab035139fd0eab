"""Turns the text `loss_fn(model(xb), yb)` into a step that runs at any batch size."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

_FORMS = "use a form such as model(xb), model(**batch) or loss_fn(model(xb), yb)"
_REPLICATORS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class ScaleError(ValueError):
    """The expression cannot be measured. The message is one line for the user."""


@dataclass(frozen=True)
class Cut:
    """Where the operands have their samples."""

    batch: int
    dims: tuple[int | None, ...] = ()  # for each tensor; none where the samples are lists' items


@dataclass(frozen=True)
class Step:
    """An expression whose operands were evaluated once."""

    code: CodeType
    first_call: CodeType  # of a model, within it
    operands: dict[str, Any]
    texts: dict[str, str]  # of the operands, as typed
    leading: Tensor  # the first tensor that a model is given
    modules: tuple[nn.Module, ...]
    cut: Cut
    backwards: int | None = None  # how many it runs itself, once that is known
    on_backward: Callable[[], None] = lambda: None  # after each of those

    @property
    def batch(self) -> int:
        return self.cut.batch

    def inputs(self, size: int, device: torch.device, alike: bool = False) -> dict[str, Any]:
        """Copies of the operands with `size` samples: all the first one if `alike`."""
        batch, dims = self.batch, iter(self.cut.dims)
        rows = [0 if alike else row % batch for row in range(size)]

        def resize(tensor: Tensor) -> Tensor:
            data = tensor.detach()
            if (dim := next(dims, None)) is None:
                return data.to(device, copy=True)
            samples: Tensor = data.unflatten(dim, (batch, -1))  # one may span several entries
            index = torch.tensor(rows, device=data.device)
            return samples.index_select(dim, index).flatten(dim, dim + 1).to(device)

        def refill(value: Any) -> Any:
            if not self.cut.dims and is_list_of_samples(value) and len(value) == batch:
                return type(value)(value[row] for row in rows)
            return value

        return {name: map_tensors(resize, refill(value)) for name, value in self.operands.items()}

    def __call__(self, inputs: dict[str, Any]) -> Any:
        return eval(self.code, dict(inputs))


def is_list_of_samples(value: Any) -> bool:
    """Whether it could be, as a detector's images and targets are."""
    return type(value) in (list, tuple) and bool(tensors_in(value))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuilds lists, tuples and mappings (a tokenizer's too) around the function's results."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: map_tensors(function, item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        rebuilt = copy.copy(value)
        for key, item in items.items():
            rebuilt[key] = item
        return rebuilt
    if isinstance(value, (list, tuple)):
        parts = [map_tensors(function, item) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def parse_step(text: str, namespace: dict[str, Any]) -> Step:
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError:
        raise ScaleError(f"{text!r} is not a Python expression: {_FORMS}") from None
    if any(isinstance(node, ast.Await | ast.Yield | ast.YieldFrom) for node in ast.walk(tree)):
        raise ScaleError(f"{text!r} has an await or a yield, which cannot be measured: {_FORMS}")
    splitter = _Splitter(namespace)
    if not splitter.runs_model(tree.body):
        splitter.evaluate_names(tree.body)
        raise ScaleError(f"{text!r} does not call a torch model by its name: {_FORMS}")
    tree.body = splitter.visit(tree.body)
    operands = splitter.operands
    batched = [t for t in splitter.arguments + tensors_in(operands) if t.ndim and len(t)]
    if not batched:
        raise ScaleError(f"{text!r} passes no tensor with a batch dimension: {_FORMS}")
    owners = (_module_of(value) for value in operands.values())
    modules = tuple(dict.fromkeys(module for module in owners if module is not None))
    if any(nn.parameter.is_lazy(p) for module in modules for p in module.parameters()):
        raise ScaleError(f"{text!r} has lazy layers without weights yet: call the model once first")
    ast.fix_missing_locations(tree)
    code, first_call = (
        compile(ast.Expression(node), "<%gpu scale>", "eval")
        for node in (tree.body, splitter.calls[0])
    )
    cut = Cut(len(batched[0]))
    return Step(code, first_call, operands, splitter.texts, batched[0], modules, cut)


def _module_of(value: object) -> nn.Module | None:
    owner = getattr(value, "__self__", value)  # model.generate, model.encode
    return owner if isinstance(owner, nn.Module) else None


def _is_path(node: ast.AST) -> bool:
    """Whether it is only a look-up, such as `models["a"].encoder`."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, (ast.Constant, ast.Name)) and _is_path(node.value)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_path(node.value))


class _Splitter(ast.NodeTransformer):
    """Replaces each largest part that runs no model with a name for its value."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self.operands: dict[str, Any] = {}
        self.arguments: list[Tensor] = []  # those of the models' own calls, which set the batch
        self.calls: list[Any] = []  # those calls, innermost first
        self.texts: dict[str, str] = {}

    def runs_model(self, root: ast.AST) -> bool:
        return any(self._is_model_call(node) for node in ast.walk(root))

    def evaluate_names(self, root: ast.AST) -> None:
        for node in ast.walk(root):
            if isinstance(node, ast.Call) and _is_path(node.func):
                self._evaluate(node.func)

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.ListComp, ast.GeneratorExp, ast.Lambda)) and self.runs_model(node):
            raise ScaleError(f"{ast.unparse(node)!r} calls the model indirectly: {_FORMS}")
        whole = isinstance(node, ast.expr) and not isinstance(node, (ast.Starred, ast.Slice))
        if isinstance(node, ast.expr) and whole and not self.runs_model(node):
            return self._operand(node)
        is_model_call, known = self._is_model_call(node), len(self.operands)
        self.generic_visit(node)
        if is_model_call:
            self.calls.append(node)
            self.arguments += tensors_in(list(self.operands.values())[known:])
        return node

    def _operand(self, node: ast.expr) -> ast.Name:
        value = self._evaluate(node)
        # A replicator would wait for other ranks, or spread the batch over other cards.
        name = f"operand_{len(self.operands)}"
        self.operands[name] = value.module if isinstance(value, _REPLICATORS) else value
        self.texts[name] = ast.unparse(node)
        return ast.Name(name, ast.Load())

    def _is_model_call(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        for part in (node.func, *node.args, *(keyword.value for keyword in node.keywords)):
            try:
                module = _module_of(self._evaluate(part)) if _is_path(part) else None
            except ScaleError:
                continue  # reported when it is evaluated as an operand
            if module is not None and next(module.parameters(), None) is not None:
                return True
        return False

    def _evaluate(self, node: ast.expr) -> Any:
        try:
            return eval(compile(ast.Expression(node), "<%gpu scale>", "eval"), self._namespace)
        except Exception as error:
            raise ScaleError(f"{ast.unparse(node)!r} failed with {one_line(error)}") from None


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
