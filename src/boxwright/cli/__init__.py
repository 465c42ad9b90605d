"""The command line. Each command imports what it needs when it runs, so that start-up is quick."""

import atexit
import gc
import os
import sys
from contextlib import suppress

import typer

from boxwright.cli import (
    check,
    demo,
    doctor,
    evaluate,
    export,
    import_,
    predict,
    recipes,
    simulate,
    track,
    train,
    view,
)
from boxwright.console import complain, explained
from boxwright.errors import InputError

app = typer.Typer(
    help="3D object detection, from raw files to official scores.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, simulate.simulate, train.train, predict.predict):
    app.command()(command)
app.command("eval")(evaluate.evaluate)
app.command()(track.track)
app.command()(check.check)
app.command()(view.view)
app.command()(export.export)
app.command("import")(import_.import_)
app.command()(recipes.recipes)
app.command()(doctor.doctor)


def main() -> None:
    """Run a command. A user's mistake prints one message and exits with 2."""
    # A printed recipe is TOML, which is UTF-8 whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        app(prog_name="boxwright")
    except (InputError, OSError) as error:
        complain(explained(error))
        sys.exit(2)


def program() -> None:
    """`main` as a process of its own, which spares the second that Python would spend searching
    the libraries' objects for cycles, on import and at exit.
    """
    gc.set_threshold(2000, 20, 1000)
    status = 1

    @atexit.register  # before the libraries' handlers, so that it runs after them
    def leave() -> None:
        for stream in sys.stdout, sys.stderr:
            with suppress(BrokenPipeError):
                stream.flush()
        os._exit(status)

    try:
        main()
    except SystemExit as stop:
        status = int(stop.code or 0)
        raise
