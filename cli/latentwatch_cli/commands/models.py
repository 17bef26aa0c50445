"""The commands that change a running service's model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument

from latentwatch.errors import LatentwatchError
from latentwatch_cli.connection import ADMIN, with_client
from latentwatch_cli.options import Device, needs_extra, setting

if TYPE_CHECKING:
    from latentwatch.client.client import Client


@with_client(ADMIN)
def model(
    client: "Client",
    action: Annotated[
        Literal["compare", "upload", "promote", "rollback", "drop"],
        Argument(help="upload puts FILE in shadow, and drop takes it out again."),
    ] = "compare",
    file: Annotated[Path | None, Argument(help="The model to upload.")] = None,
) -> None:
    """Try a model in shadow, compare it with the active one, promote it, or roll back."""
    if (action == "upload") != (file is not None):
        raise LatentwatchError("upload takes a model file, and the other actions take none")
    if file:
        from latentwatch.model.model import Model

        _show(client.upload(Model.load(file, "cpu").content))
    elif action == "drop":
        _show(client.upload(None))
    else:
        actions = {"compare": client.models, "promote": client.promote}
        _show(actions.get(action, client.roll_back)())


@with_client(ADMIN)
def retrain(
    client: "Client",
    output: Annotated[
        Path | None,
        setting("OUTPUT", "Also write the model and its report here.", "--output", "-o"),
    ] = None,
    start: Annotated[
        str | None, setting("FROM", "Train from here.", "--from", metavar="TIME")
    ] = None,
    until: Annotated[str | None, setting("UNTIL", "Train up to here.", metavar="TIME")] = None,
    exclude: Annotated[
        list[str] | None, setting("EXCLUDE", "A period that was not normal.", metavar="TIME..TIME")
    ] = None,
    device: Device = "auto",
) -> None:
    """Train on the service's recent records, as its model was trained, and put that in shadow."""
    from latentwatch_cli.commands.train import check_model_path, train_and_report

    if output:
        check_model_path(output)
    with needs_extra("train"):
        from latentwatch_training.retraining import recent_records
    period = {"start": start, "until": until, "exclude": exclude or (), "device": device}
    trained = train_and_report(*recent_records(client, **period), output)
    _show(client.upload(trained.content))
    print("Compare the two with `latentwatch model`, and then `latentwatch model promote`.")


def _show(models: dict[str, Any]) -> None:
    roles = ("active", "shadow", "previous")
    print(", ".join(f"{role}: {models[role] or 'none'}" for role in roles))
    if (flagged := models["flagged"]) and (records := sum(flagged.values())):
        active, shadow = (flagged["by_both"] + flagged[x] for x in ("by_active", "by_shadow"))
        print(
            f"Of {records:,} live records, the active model flagged {active:,} "
            f"({active / records:.2%}) and the shadow {shadow:,} ({shadow / records:.2%}). "
            f"Both flagged {flagged['by_both']:,}."
        )
