"""The `heldout` command."""

import typer

from heldout.commands import (
    datasets,
    models,
    runs,
    service,
    sharing,
    studies,
    tokens,
    uploaded_models,
)

app = typer.Typer(
    help="Find out how well a model generalizes, with one test evaluation per run.",
    epilog="Start with: heldout run data.csv --target y. A token goes in HELDOUT_TOKEN.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in studies, runs, models, uploaded_models, datasets, sharing, service:
    app.add_typer(commands.app)
app.add_typer(tokens.app, name="token", rich_help_panel="Users")
