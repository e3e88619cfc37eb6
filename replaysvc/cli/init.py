"""replaysvc init"""

from __future__ import annotations

import contextlib
import shlex
import sys
from typing import Annotated

import typer

from replaysvc.cli import options, output
from replaysvc.cli.progress import reading_progress
from replaysvc.errors import SpecError


def command(
    env: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Gymnasium id, or module:factory.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="minari:ID, rlds:DIR or lerobot:DIR.")
    ] = None,
    split: options.Split = None,
    file: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Where to write. - prints it.")
    ] = "replay.yaml",
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write a commented replay.yaml for an environment or a dataset."""
    from replaysvc import formats
    from replaysvc.gym.starter import starter_file

    with contextlib.redirect_stdout(sys.stderr):  # Some environments print as they start.
        if dataset and not env:
            with reading_progress() as progress:
                text = formats.starter_file(dataset, split=split, progress=progress)
        elif env and not (dataset or split):
            text = starter_file(env)
        else:
            raise SpecError("give either --env, or --dataset and perhaps --split")
    if file == "-":
        print(text, end="")
        return
    try:
        with open(file, "w" if force else "x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise SpecError(f"{file} exists: replace it with --force, or use --output") from None
    except OSError as error:
        raise SpecError(f"cannot write {file}: {error.strerror}") from None
    message = f"Wrote {file}. Run it with: replaysvc serve {shlex.quote(file)}"
    output.console().print(output.text(message), soft_wrap=True)
