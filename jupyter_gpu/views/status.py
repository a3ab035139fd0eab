"""The table of `%gpu`, as HTML and as plain text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from jupyter_gpu.monitor.readings import Gpu, Sample
from jupyter_gpu.views.answer import Answer, Table, age, page_link
from jupyter_gpu.views.scene import GREY, MEMORY
from jupyter_gpu.views.words import UNKNOWN, figure, moment, size, used_of

_HEADER = (
    *("GPU", "Name", "This kernel", "Memory", "Tensors", "Cache", "Other"),
    *("Utilization", "Temperature", "Power"),
)
_MEMORY = 3  # the column with the bar
_PARTS = 4, 5, 6  # of the memory
_NAME, _SEEN_AS, _TEMPERATURE = 1, 2, 8
_BY_IMPORTANCE = 0, 1, 3, 7, 8, 9
_SHADES = (MEMORY, "#99c1f1", GREY)  # tensors, cache, other


@dataclass(frozen=True)
class _Row:
    cells: tuple[str, ...]
    bar: tuple[float, ...] = ()


def bundle(sample: Sample, notes: Sequence[str], page: str | None = None) -> dict[str, str]:
    host = sample.host
    lines = [
        *(f"GPU {gpu.index} is not answering: {gpu.error}" for gpu in sample.gpus if gpu.error),
        *notes,
        f"Host: CPU {figure(host.cpu, '%')} · RAM {used_of(host.memory_used, host.memory_total)}",
    ]
    rows = [row for gpu in sample.gpus for row in _rows(gpu)]
    plain = Table(_HEADER, [row.cells for row in rows], words=range(_MEMORY))
    text = Answer(*lines, age(moment(sample.time)), page_link(page))._repr_html_()
    return {
        "text/plain": "\n".join([plain.text(), *lines] if rows else lines),
        "text/html": f'<div class="jupyter-gpu-status">{_html(rows)}{text}</div>',
    }


def _rows(gpu: Gpu) -> Iterator[_Row]:
    seen = {True: "visible", False: "hidden", None: UNKNOWN}[gpu.visible]
    if gpu.cuda_index is not None and not gpu.error:
        seen = f"cuda:{gpu.cuda_index}"
    power = figure(gpu.power, " W")
    if gpu.power is not None and gpu.power_limit:
        power = f"{gpu.power:.0f} / {gpu.power_limit:.0f} W"
    rest = (figure(gpu.utilization, "%"), figure(gpu.temperature, " °C"), power)
    own = (gpu.tensors, gpu.cache)
    cells, bar = _memory(gpu.memory_used, gpu.memory_total, *own)
    if gpu.shares_ram:
        cells = ("shared with host", *cells[1:])
    yield _Row((str(gpu.index), gpu.name or UNKNOWN, seen, *cells, *rest), bar)
    for place, part in enumerate(gpu.slices):
        held = own if part.visible else (None, None)
        cells, bar = _memory(part.memory_used, part.memory_total, *held)
        name = f"└ MIG slice {place}"
        yield _Row(("", name, seen if part.visible else "hidden", *cells, "", "", ""), bar)


def _memory(
    used: int | None, total: int | None, tensors: int | None, cache: int | None
) -> tuple[tuple[str, ...], tuple[float, ...]]:
    other = None if used is None else max(used - (tensors or 0) - (cache or 0), 0)
    parts = (tensors, cache, other)
    bar = tuple((part or 0) / total for part in parts) if total else ()
    return (used_of(used, total), *map(size, parts)), bar


def _html(rows: list[_Row]) -> str:
    """What matters most comes first, since a narrow window cuts off the right.

    To save a column, how this kernel sees a card stands below its name.
    """
    columns = list(_BY_IMPORTANCE)
    if any(row.cells[_PARTS[0]] != UNKNOWN for row in rows):
        columns += _PARTS

    def cell(tag: str, column: int, content: str) -> str:
        side = "right" if column in _PARTS else "left"
        wraps = "min-width:6em" if column == _NAME else "white-space:nowrap"
        return f'<{tag} style="text-align:{side};padding:.4em;{wraps}">{content}</{tag}>'

    def line(row: _Row) -> str:
        contents = [escape(text) for text in row.cells]
        if row.cells[_SEEN_AS] != UNKNOWN:
            contents[_NAME] += f'<div style="color:{GREY}">{contents[_SEEN_AS]}</div>'
        contents[_MEMORY] += _bar(row.bar)
        return f"<tr>{''.join(cell('td', n, contents[n]) for n in columns)}</tr>"

    titles = list(_HEADER)
    titles[_TEMPERATURE] = "Temp."
    for column, shade in zip(_PARTS, _SHADES, strict=True):
        titles[column] = f'<span style="color:{shade}">■</span> {titles[column]}'
    head = "".join(cell("th", column, titles[column]) for column in columns)
    body = "".join(map(line, rows))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if rows else ""


def _bar(shares: tuple[float, ...]) -> str:
    if not shares:
        return ""
    parts = "".join(
        f'<div style="float:left;height:6px;width:{int(1000 * min(share, 1)) / 10}%;'
        f'background-color:{shade}"></div>'
        for share, shade in zip(shares, _SHADES, strict=True)
    )
    track = "width:96px;height:6px;margin-top:3px;overflow:hidden"
    return f'<div style="{track};background-color:rgba(128,128,128,0.2)">{parts}</div>'
