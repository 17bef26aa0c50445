"""`latentwatch train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Context, Option

from latentwatch.errors import LatentwatchError
from latentwatch_cli.options import (
    Data,
    DateOrder,
    Device,
    TimeZone,
    check_overwrite,
    needs_extra,
    whole_numbers,
)

if TYPE_CHECKING:
    from latentwatch.model.model import Model
    from latentwatch_training.recipe import Recipe


Names = list[str] | None  # an option that may be repeated


def train(
    invocation: Context,
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="The model to write, as MODEL.onnx.")],
    time_column: Annotated[str | None, Option(help="Default: found by name or content.")] = None,
    asset_column: Annotated[str | None, Option(help="Says which machine a row is from.")] = None,
    label_column: Annotated[
        str | None, Option(help="Rows where it is not 0 stay out of training, and test each size.")
    ] = None,
    tag_columns: Annotated[
        Names, Option("--tag-column", help="A category to carry on events. May be repeated.")
    ] = None,
    ignore: Annotated[Names, Option(help="A column to leave out. May be repeated.")] = None,
    context: Annotated[
        Names, Option(help="An input that explains the others and is never blamed.")
    ] = None,
    counters: Annotated[
        Names, Option("--counter", help="A running total, beyond those that are recognised.")
    ] = None,
    missing_values: Annotated[
        list[float] | None,
        Option("--missing-value", help="A number that stands for no reading, such as -200."),
    ] = None,
    start: Annotated[str | None, Option("--from", metavar="TIME", help="Train from here.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Train up to here.")] = None,
    exclude: Annotated[Names, Option(metavar="TIME..TIME", help="A period to leave out.")] = None,
    first: Annotated[int | None, Option(help="Train on each asset's first N rows.")] = None,
    trim: Annotated[bool, Option(help="Leave out rows that look like faults.")] = True,
    baseline: Annotated[
        str, Option(metavar="auto|off|4h", help="Detrend drifting sensors over this window.")
    ] = "auto",
    asset_baseline: Annotated[
        int | None, Option(help="Centre each asset on the mean of its first N records.")
    ] = None,
    bottleneck: Annotated[
        str | None, Option(metavar="1,2,8", help="Sizes to sweep. Default: coarse, then fine.")
    ] = None,
    hidden: Annotated[
        str | None,
        Option(metavar="128,64", help="The encoder's widths; with --shape, its channels (16,32)."),
    ] = None,
    false_alarm_rate: Annotated[float, Option(help="The share of normal records to flag.")] = 0.001,
    score: Annotated[
        Literal["auto", "reconstruction"],
        Option(help="reconstruction is the papers' method alone."),
    ] = "auto",
    network: Annotated[
        Literal["autoencoder", "pca"], Option(help="What to export.")
    ] = "autoencoder",
    shape: Annotated[
        str | None,
        Option(metavar="28,28", help="Records are images, or spectra of this length: convolve."),
    ] = None,
    sweep_hidden: Annotated[
        bool, Option("--sweep-hidden", help="Also try other hidden widths and depths.")
    ] = False,
    scaling: Annotated[Literal["standard", "minmax"], Option(help="Of each sensor.")] = "standard",
    activation: Annotated[
        Literal["silu", "relu", "tanh"], Option(help="Of hidden layers.")
    ] = "silu",
    output_activation: Annotated[
        Literal["linear", "sigmoid"], Option(help="sigmoid needs --scaling minmax.")
    ] = "linear",
    dropout: Annotated[float, Option(help="The share of hidden units dropped in training.")] = 0.0,
    loss: Annotated[Literal["l2", "l1"], Option(help="For training and for the score.")] = "l2",
    holdout: Annotated[float, Option(help="The share of rows kept for validation.")] = 0.3,
    steps: Annotated[int, Option(help="Maximum training steps per network.")] = 2000,
    seed: Annotated[int, Option(help="The same seed gives the same model.")] = 0,
    date_order: DateOrder = None,
    time_zone: TimeZone = None,
    device: Device = "auto",
) -> None:
    """Learn what normal records look like, and write the model, with a report beside it."""
    from latentwatch_training.recipe import Recipe

    check_model_path(output, *data)
    # Every option has the name of a field of Recipe.
    options = {name: x for name, x in invocation.params.items() if name not in ("data", "output")}
    for name in ("shape", "bottleneck", "hidden"):
        options[name] = whole_numbers(options[name], f"--{name}")
    train_and_report(data, Recipe(**options), output)


def check_model_path(output: Path, *inputs: Path) -> None:
    if output.suffix.lower() != ".onnx":
        raise LatentwatchError(f"the model's name must end in .onnx, unlike {output}")
    for path in (output, output.with_suffix(".html")):
        check_overwrite(path, *inputs)


def train_and_report(data: object, recipe: "Recipe", output: Path | None) -> "Model":
    from latentwatch_cli import terminal

    with needs_extra("train"):
        from latentwatch_training.pipeline import run_training
        from latentwatch_training.report.training import write_training_report
        from latentwatch_training.report.verdict import give_verdict
        from latentwatch_training.search.hidden import influence

    with terminal.progress() as advance:
        run = run_training(data, recipe, advance)
    terminal.show_model(run.model.manifest, [trial.point for trial in run.pca])
    if run.grid:
        spans = ", ".join(f"{name} {span:.4f}" for name, span in influence(run.grid).items())
        hidden = ",".join(map(str, run.recipe.layers))
        terminal.out.print(f"How far each choice moves the AUC: {spans}. Chose hidden {hidden}.")
    verdict = give_verdict(run)
    terminal.out.print(f"\n{verdict.headline}", style="bold")
    for finding in verdict.findings:
        terminal.out.print(f"- {finding}")
    if output:
        run.model.save(output)
        write_training_report(run, output.with_suffix(".html"))
        terminal.out.print(f"\nWrote {output} and {output.with_suffix('.html')}")
    return run.model
