"""Runs in words: the list, one run in full, and how one ended."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from jupyter_gpu.monitor import clock
from jupyter_gpu.runs import curves
from jupyter_gpu.runs.run import UNDER_WAY, LastReading, Run, clipped
from jupyter_gpu.views import picture, words
from jupyter_gpu.views.answer import Answer, Aside, Note, Part, Table, Verbatim, age
from jupyter_gpu.views.scene import compose, warnings
from jupyter_gpu.views.words import UNKNOWN


def table(runs: Sequence[Run]) -> Table:
    """What matters most comes first, since a narrow window cuts off the right."""
    columns = ["Run", "Outcome", "Notebook", "Started", "Time", "Cell", "Code"]
    return Table(columns, list(map(_row, runs)), words=(1, 2, 3, 6))


def _row(run: Run) -> list[str]:
    outcome: str = run.state
    if run.failure:
        outcome += f": {run.failure.error.partition(':')[0]}"
    return [
        str(run.number),
        outcome,
        clipped(os.path.basename(run.notebook), 30) if run.notebook else UNKNOWN,
        words.moment(run.started),
        took(run) or UNKNOWN,
        UNKNOWN if run.cell is None else str(run.cell),
        clipped(run.source, 40),
    ]


def took(run: Run) -> str | None:
    """None for a run that was last seen as it began."""
    return words.duration(run.seconds) if run.seconds else None


def age_of(runs: Sequence[Run]) -> Aside | None:
    """A run that goes on must not seem to do so for ever in a saved notebook."""
    is_any_under_way = any(run.state in UNDER_WAY for run in runs)
    return age(words.moment(clock.now())) if is_any_under_way else None


def in_full(run: Run, packed_curves: bytes | None) -> dict[str, str]:
    """A MIME bundle: how it ended, its picture, and what `%%fitbatch` said."""
    where = f", in {run.notebook}" if run.notebook else ""
    above = Answer(Verbatim(f"Run {run.number}{where}"), *_account(run), age_of([run])).bundle()
    said: list[Part] = [*_notes(run)]
    if run.report:
        said.append(Verbatim(run.report, is_code=True))
    if packed_curves is None:
        below = Answer(*said).bundle()
    else:
        trace, totals = curves.unpack(packed_curves)
        text = Answer(words.summary(trace, totals), *warnings(trace), *said)
        below = picture.bundle(compose(trace, live=False), text, repr(text))
    return {kind: f"{above[kind]}\n{below[kind]}".strip() for kind in above}


def death_notice(run: Run) -> Answer:
    lead = "A kernel of this notebook died while a cell was running."
    more = [f"`%gpu runs {run.number}` shows its curves."] if run.has_readings else []
    return Answer(Note("jupyter_gpu", lead, [*_account(run), *more]))


def replay(run: Run) -> Answer:
    """For a page that was reloaded before the cell ended, and so never got its output."""
    lead = "This page was reloaded, and missed the end of a cell."
    return Answer(Note("jupyter_gpu", lead, list(_account(run))), *_notes(run))


def _notes(run: Run) -> Iterator[Note]:
    return (Note("%%fitbatch", note) for note in run.notes)


def _account(run: Run) -> Iterator[Part]:
    yield _headline(run)
    if run.source:
        yield Verbatim(run.source, is_code=True)
    yield from map(Verbatim, details(run))


def _headline(run: Run) -> str:
    cell = "A cell" if run.cell is None else f"Cell [{run.cell}]"
    when = words.moment(run.since)
    after = f"after {took(run)}" if run.seconds else "as it began"
    return {
        "running": f"{cell} has been running since {when}.",
        "paused": f"{cell} has been paused since {when}.",
        "finished": f"{cell} finished on {when}, {after}.",
        "interrupted": f"{cell} was interrupted on {when}, {after}.",
        "failed": f"{cell} failed on {when}, {after}.",
        "died": f"{cell} died with its kernel. It was last seen on {when}, {after}.",
    }[run.state]


def details(run: Run) -> list[str]:
    """Plain lines on why the run is in its state. They may hold the user's text."""
    if run.state == "paused":
        return [run.pause]
    if run.state == "died":
        return [*_last_readings(run), _cause(run)]
    if run.failure is None:
        return []
    failure = run.failure
    place = f"On line {failure.line}{': ' * bool(failure.code)}{failure.code}"
    return [failure.error, place] if failure.line else [failure.error]


def _last_readings(run: Run) -> list[str]:
    parts = [f"host RAM {words.used_of(run.ram.used, run.ram.total)}"] if run.ram else []
    parts += map(_card, run.cards)
    return [f"Last readings: {' · '.join(parts)}."] if parts else []


def _card(card: LastReading) -> str:
    if card.error:
        return f"GPU {card.index} not answering"
    figures = [
        words.used_of(card.memory_used, card.memory_total),
        words.figure(card.utilization, "% busy"),
        words.figure(card.temperature, " °C"),
    ]
    return f"GPU {card.index} {', '.join(figure for figure in figures if figure != UNKNOWN)}"


def _cause(run: Run) -> str:
    """A full or a hot card kills no process, so neither is ever named."""
    if not run.has_readings:
        return (
            "It died before any reading was recorded. One call that takes all the RAM looks like "
            "this, and so does a crash in a library."
        )
    if (ram := run.ram) and ram.is_running_out:
        rate = f", and {words.size(ram.growth)} more went each second" if ram.growth >= 1e6 else ""
        return (
            f"Likely cause: the host's RAM ran out. The kernel held {words.size(ram.own)}, "
            f"{words.size(ram.room)} was left{rate}. "
            "Load less data at a time, or use fewer DataLoader workers."
        )
    if lost := next((card for card in run.cards if card.error), None):
        return (
            f"Likely cause: GPU {lost.index} had stopped answering ({lost.error}). "
            "Check with nvidia-smi."
        )
    return "The readings show no cause. A forced restart or a crash in a library looks like this."
