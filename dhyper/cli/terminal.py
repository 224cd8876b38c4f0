"""What the commands show: progress, warnings and summaries."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

from dhyper.errors import DataWarning

shown_warnings: list[str] = []  # by the running command


def one_line(text: Any) -> str:
    """Text from a user's files may hold line breaks, or escapes that a terminal would act on."""
    joined = " ".join(line.strip() for line in str(text).splitlines())
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in joined)


def in_command_terms(message: Any) -> str:
    """The library's advice names Python arguments, and here they are options."""
    text = re.sub(r"filters=\{'(\w+)': \.\.\.\}", r"--filter \1=...", one_line(message))
    text = re.sub(r"(?<=[ (])(space|runs|start)=(?=[,.)])", r"--\1", text)
    text = text.replace("with atlas_map=", "with --atlas-map").replace("with subject=", "with --subject")
    text = re.sub(r"check_(scale|people)=False", r"--no-check-\1", text)
    return text.replace("overwrite=True (--overwrite)", "--overwrite")


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def show(facts: Mapping[str, Any]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        click.echo(f"{name:{width}}  {one_line(value)}")


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each distinct warning once, as one line."""
    shown_warnings.clear()

    def show_once(message: Any, *_: Any, **__: Any) -> None:
        if (text := in_command_terms(message)) not in shown_warnings:
            shown_warnings.append(text)
            print(f"Warning: {text}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = show_once
        yield


@contextmanager
def progress_bar() -> Iterator[None]:
    """The engine's current step, on a terminal only."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from dhyper.engine.progress import listening

    if not sys.stderr.isatty():
        yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    console = Console(stderr=True, soft_wrap=True)
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def update(step: str, done: int, total: int) -> None:
            if not done:
                bar.reset(task)
            bar.update(task, description=step, completed=done, total=total)

        with listening(update):
            yield
