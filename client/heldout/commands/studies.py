"""The commands that start, resume and evaluate a run, and show its results."""

import json
import os
import pkgutil
import site
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from heldout import launcher
from heldout.commands.common import (
    FAILED,
    INTERRUPTED,
    AsJson,
    MaxLooks,
    Parent,
    Read,
    RunId,
    Url,
    connect_client,
    exit_on_error,
    parse_upload_options,
    require_running_service,
)
from heldout.connection import Json
from heldout.display import print_message, show_json, show_run
from heldout.errors import Refused, RunFailed, ServiceError
from heldout.external.registry import is_estimator, list_external_models
from heldout.run import Run
from heldout.sources import is_upload, load_spec

app = typer.Typer()

DEFAULT_OUTPUT_DIRECTORY = Path("heldout-results")
Out = Annotated[
    Path, typer.Option(help="The report, plots and tables go into a subdirectory of this.")
]
Wait = Annotated[bool, typer.Option(help="Wait for the run. Without, print its id and return.")]
Estimators = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE:NAME", help="Your own estimator, which this process fits."),
]
Jobs = Annotated[int, typer.Option(help="The processes that fit --model. -1 is one for each core.")]
THRESHOLD_HELP = "Give a number, f1, recall=R, precision=P or costs=FALSE_POSITIVE:FALSE_NEGATIVE."
Threshold = Annotated[str | None, typer.Option(help=f"For two classes. {THRESHOLD_HELP}")]


@app.command("run", rich_help_panel="Runs")
def start_run(
    source: Annotated[
        str,
        typer.Argument(
            help="A data file, a directory of images, a spec file, or a data set's name or id."
        ),
    ],
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    name: Annotated[str | None, typer.Option(help="Your name for the run.")] = None,
    model: Estimators = None,
    jobs: Jobs = -1,
    exclude: Annotated[
        list[str] | None, typer.Option(help="A column to leave out. Can be repeated.")
    ] = None,
    weight: Annotated[str | None, typer.Option(help="A column of row weights.")] = None,
    metric: Annotated[str | None, typer.Option(help="The score to choose by.")] = None,
    mode: Annotated[
        Literal["fast", "full"] | None, typer.Option(help="The size of grids and budgets.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Draws subsets, folds and weights.")] = None,
    threshold: Threshold = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", help="Any spec field, as task=regression or split.time=null."),
    ] = None,
    read: Read = None,
    parent: Parent = None,
    max_looks: MaxLooks = None,
    test: Annotated[bool, typer.Option("--test", help="Also spend the test evaluation.")] = False,
    wait: Wait = True,
    out: Out = DEFAULT_OUTPUT_DIRECTORY,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Run studies and print the verdict. Starts a temporary service if none is running."""
    if test and not wait:
        raise typer.BadParameter(
            "--test needs a finished run, so it cannot be combined with --no-wait.",
            param_hint="--no-wait",
        )
    if model and (len(model) > 1 or not wait):
        raise typer.BadParameter(
            "A run takes one estimator, which this command fits while it waits. Give --model once, "
            "without --no-wait.",
            param_hint="--model",
        )
    spec_fields: Json = {
        "model": _import_estimator(model[0]) if model else None,
        "name": name,
        "weight": weight,
        "metric": metric,
        "mode": mode,
        "seed": seed,
        "threshold": _parse_threshold_rule(threshold),
    }
    options = parse_upload_options(read, parent=parent, max_looks=max_looks)
    with exit_on_error():
        spec = load_spec(source)
        if not wait:
            url = require_running_service(url)
    if exclude:
        spec_fields["exclude"] = [*spec.get("exclude", ()), *exclude]
    spec |= {field: value for field, value in spec_fields.items() if value is not None}
    for assignment in settings or ():
        spec = _apply_assignment(spec, assignment)
    if is_upload(spec.get("dataset")):
        # Running an unchanged file again stores no second copy.
        options = {"reuse": True} | options
    with connect_client(url, workers=True) as client:
        run = client.run(spec, target, upload=options, wait=False, n_jobs=jobs)
        if not wait:
            _print_run_id(run, as_json)
            return
        succeeded = _wait_or_cancel(run)
        if succeeded and test:
            try:
                run.evaluate()
            except Refused, RunFailed:
                _report_run(run, out, as_json, url)
                raise
        _report_run(run, out, as_json, url)
    raise typer.Exit(0 if succeeded else FAILED)


@app.command("show", rich_help_panel="Runs")
def show_run_results(
    run_id: RunId,
    wait: Annotated[bool, typer.Option("--wait", help="Wait; exit 1 unless it succeeds.")] = False,
    out: Out = DEFAULT_OUTPUT_DIRECTORY,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Print what a run has found so far, and save its report."""
    with connect_client(url, workers=wait) as client:
        run = client.get_run(run_id)
        succeeded = not wait or _wait_for_success(run)
        _report_run(run, out, as_json, url)
    raise typer.Exit(0 if succeeded else FAILED)


@app.command("resume", rich_help_panel="Runs")
def resume_run(
    run_id: RunId,
    model: Estimators = None,
    jobs: Jobs = -1,
    wait: Wait = True,
    out: Out = DEFAULT_OUTPUT_DIRECTORY,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Do the rest of a cancelled, failed or interrupted run."""
    estimators = [_import_estimator(reference) for reference in model or ()]
    with (
        exit_on_error(),
        connect_client(url if wait else require_running_service(url), workers=True) as client,
    ):
        run = client.get_run(run_id).resume(estimators, n_jobs=jobs)
        if not wait:
            _print_run_id(run, as_json)
            return
        succeeded = _wait_or_cancel(run)
        # The resumed work may be a failed evaluation, so wait for that too.
        with suppress(Refused):
            run.evaluation()
        _report_run(run, out, as_json, url)
    raise typer.Exit(0 if succeeded else FAILED)


@app.command("test", rich_help_panel="Runs")
def spend_test_evaluation(
    run_id: RunId,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A finalist's id, from any run on this split. Repeatable."),
    ] = None,
    threshold: Threshold = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="First refit on training and validation rows.")
    ] = False,
    estimator: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="For --refit: the run's own estimator."),
    ] = None,
    out: Out = DEFAULT_OUTPUT_DIRECTORY,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Spend a run's one test evaluation."""
    estimators = [_import_estimator(reference, "--estimator") for reference in estimator or ()]
    rule = _parse_threshold_rule(threshold)
    with connect_client(url, workers=True) as client:
        run = client.get_run(run_id)
        run.evaluate(model or None, threshold=rule, refit=refit, estimators=estimators)
        _report_run(run, out, as_json, url, with_studies=False)


def _import_estimator(reference: str, option: str = "--model") -> Any:
    """Import MODULE:NAME, also from the working directory. A class or a function is called."""
    module_name, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise typer.BadParameter(
            f"Give MODULE:NAME, such as models:pipeline, got {reference!r}.", param_hint=option
        )
    _add_working_directory_to_path()
    try:
        value = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        message = f"Cannot import {reference}: {error}"
        raise typer.BadParameter(message, param_hint=option) from None
    if isinstance(value, type) or (callable(value) and not is_estimator(value)):
        value = value()
    if not is_estimator(value):
        raise typer.BadParameter(
            f"{reference} must be an estimator or return one, got {value!r:.80}.",
            param_hint=option,
        )
    return value


def _add_working_directory_to_path() -> None:
    """Add it after the standard library, which a user's `random.py` would otherwise replace."""
    site_directories = {site.getusersitepackages(), *site.getsitepackages()}
    indices = (index for index, path in enumerate(sys.path) if path in site_directories)
    sys.path.insert(next(indices, len(sys.path)), str(Path.cwd()))
    # The processes that fit the estimator inherit `sys.path` only after their first imports.
    os.environ["PYTHONSAFEPATH"] = "1"


def _apply_assignment(spec: Json, assignment: str) -> Json:
    """Return `spec` with FIELD=VALUE applied. VALUE is parsed as JSON, or else kept as a string."""
    path, separator, text = assignment.partition("=")
    name, _, nested_path = path.partition(".")
    if not separator or (nested_path and not isinstance(spec.get(name, {}), dict)):
        raise typer.BadParameter(
            f"Give FIELD=VALUE, such as split.group=patient, got {assignment!r}.",
            param_hint="--set",
        )
    if nested_path:
        return spec | {name: _apply_assignment(spec.get(name, {}), f"{nested_path}={text}")}
    with suppress(ValueError):
        return spec | {name: json.loads(text)}
    return spec | {name: text}


def _parse_threshold_rule(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    if text.lower() == "f1":
        return {"best": "f1"}
    name, _, value = text.rpartition("=")
    try:
        if name == "costs":
            costs = map(float, value.split(":"))
            return {name: dict(zip(("false_positive", "false_negative"), costs, strict=True))}
        return {name or "value": float(value)}
    except ValueError:
        raise typer.BadParameter(THRESHOLD_HELP, param_hint="--threshold") from None


def _wait_for_success(run: Run) -> bool:
    try:
        run.wait()
    except RunFailed as error:
        print_message(f"Error: {error}", error=True)
        return False
    except ServiceError:
        raise
    except Exception:
        # The user's estimator has raised it.
        traceback.print_exc()
        return False
    return True


def _wait_or_cancel(run: Run) -> bool:
    """Wait for the run and return whether it succeeded. Ctrl-C cancels the run."""
    try:
        return _wait_for_success(run)
    except KeyboardInterrupt:
        with suppress(Refused):
            run.cancel()
            option = " --model MODULE:NAME" if list_external_models(run.status()["spec"]) else ""
            print_message(
                f"Cancelled. `heldout resume {run.id}{option}` does the rest.", error=True
            )
        raise typer.Exit(INTERRUPTED) from None


def _print_run_id(run: Run, as_json: bool) -> None:
    if as_json:
        show_json(run.status())
    else:
        print_message(run.id)


def _report_run(
    run: Run, out: Path, as_json: bool, url: str | None, with_studies: bool = True
) -> None:
    digest = run.digest()
    if as_json:
        evaluation: Json | None = run.evaluation().answer if digest["test"]["done"] else None
        results = {
            "verdict": digest["verdict"],
            "results": run.results(),
            "test_evaluation": evaluation,
        }
        show_json(run.status() | results | {"report_file": str(run.save(out / run.id))})
        return
    show_run(digest, with_studies)
    print_message(f"\nRun:    {run.id}")
    report_path = run.save(out / run.id)
    print_message(f"Report: {report_path}", f"link {report_path.absolute().as_uri()}")
    # A temporary service ends with this command, and its pages with it.
    if url or launcher.find_service_url():
        print_message(f"Online: {run.report_url}", f"link {run.report_url}")
    if not digest["test"]["done"] and run.state == "succeeded":
        print_message(
            f"Once you have chosen, `heldout test {run.id}` spends the one test evaluation."
        )
