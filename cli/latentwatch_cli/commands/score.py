"""`latentwatch score`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from latentwatch_cli import options
from latentwatch_cli.options import Data, DateOrder, Device, Output, TimeZone, check_overwrite


def score(
    model: Annotated[Path, Argument(help="A model that `train` wrote.")],
    data: Data,
    output: Output,
    threshold: Annotated[float | None, Option(help="Default: the model's own.")] = None,
    incidents: Annotated[
        Path | None, Option(help="Backtest the incident rules, into this .csv or .parquet file.")
    ] = None,
    rule: Annotated[
        list[str] | None, Option(metavar="RULE=VALUE", help="For --incidents, such as on_delay=5.")
    ] = None,
    report: Annotated[
        bool, Option("--report", help="Also write an analysis, as OUTPUT-report.html.")
    ] = False,
    tag_column: Annotated[
        list[str] | None, Option(help="A further category to carry and analyse. May be repeated.")
    ] = None,
    date_order: DateOrder = None,
    time_zone: TimeZone = None,
    device: Device = "auto",
) -> None:
    """Score a file: one row out for each row in, in the same order."""
    from latentwatch.incidents.types import read_rules
    from latentwatch.model.model import Model, check_threshold
    from latentwatch.offline import Observer, score_files
    from latentwatch.tables.reader import Reader
    from latentwatch.tables.writer import check_output, write_file
    from latentwatch_cli import terminal

    check_overwrite(output, model, *data)
    loaded = Model.load(model, device).with_time_zone(time_zone)
    threshold = loaded.threshold if threshold is None else check_threshold(threshold)
    reader, written, backtest = Reader(loaded.manifest, date_order), [output], None
    with terminal.progress(quiet=True) as advance:
        observers: list[Observer] = [lambda *_: advance("Scoring", reader.done)]
        if report:
            with options.needs_extra("train"):
                from latentwatch_training.report.sampling import ReportSample
                from latentwatch_training.report.scored import write_score_report
            sample = ReportSample()
            observers.append(sample.add)
        if incidents:
            from latentwatch.incidents.backtest import Backtest
            from latentwatch.incidents.tracker import Tracker

            check_output(incidents)
            check_overwrite(incidents, model, output, *data)
            backtest = Backtest(Tracker(loaded, threshold, read_rules(options.rule_values(rule))))
        summary = score_files(
            loaded, reader, data, output, threshold, tag_column or [], backtest, observers
        )
    reader.notices.log()
    terminal.show_missing_and_rejected(summary.rejected, summary.first_rejected, summary.missing)
    if incidents and backtest:
        table, sentence = backtest.finish()
        write_file(table, incidents)
        written.append(incidents)
        terminal.out.print(sentence)
    if report:
        written.append(output.with_name(f"{output.stem}-report.html"))
        write_score_report(written[-1], loaded, threshold, summary, sample)
    terminal.out.print(
        f"Scored {summary.rows - summary.rejected:,} rows on {loaded.runtime.device}; "
        f"{summary.flagged:,} are above the threshold of {threshold:.4g}. "
        f"Wrote {' and '.join(map(str, written))}"
    )
