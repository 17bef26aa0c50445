import numpy as np
import polars as pl
import pytest

from benchmarks.fleet import session_log
from latentwatch.sessions import daily_features
from latentwatch.simulator import example_faults, simulate
from latentwatch_training import Recipe, train
from latentwatch_training.pipeline import run_training
from latentwatch_training.report.group_ranking import rank_groups
from latentwatch_training.report.verdict import give_verdict
from tests.rig import PUMPS, Service, run

HOSTILE = "</script><img src=x onerror=alert(1)><a href='https://example.com'>x</a>"


def open_report(page, path):
    """Every plot must have drawn something, in a file of under 10 MB."""
    assert path.stat().st_size < 10_000_000
    page.goto(path.as_uri())
    page.wait_for_function(
        "[...document.querySelectorAll('.plot')].every(p => p.querySelector('.trace'))"
    )
    assert page.locator("main img, main a").count() == 0
    return page.locator(".verdict").inner_text()


def test_the_training_report_opens_with_a_verdict_and_shows_the_evidence(page, tmp_path):
    history = simulate(1000).rename({"flow": HOSTILE}).with_columns(note=pl.lit(HOSTILE))
    train(history, report=tmp_path / "r.html", steps=300, false_alarm_rate=0.02)
    assert open_report(page, tmp_path / "r.html").startswith("The model is fit for use.")
    assert page.locator(".plot").count() == 4
    assert {"PCA", "chosen: 2"} <= set(page.locator("#auc .legendtext").all_text_contents())
    assert "threshold" in page.locator("#histogram").text_content()
    columns = page.locator("#columns").inner_text()
    assert HOSTILE in columns
    assert "not a sensor: text" in columns


@pytest.mark.parametrize(
    ("data", "finding"),
    [
        (np.random.default_rng(0).normal(size=(2000, 4)), "curve is flat"),
        (simulate(20), "too few rows"),
    ],
)
def test_the_verdict_says_when_the_data_cannot_support_a_model(data, finding):
    verdict = give_verdict(run_training(data, Recipe(steps=100)))
    assert verdict.headline == "This data cannot support a dependable model."
    assert finding in " ".join(verdict.findings)


def test_a_million_rows_with_dirt_and_hostile_names_give_a_small_report(page, tmp_path):
    plant = simulate(250_000, faults=example_faults(250_000)[:1], seed=1)
    plant = plant.with_columns(pl.col("asset").replace("pump-1", HOSTILE))
    plant[5, "flow"], plant[6, "flow"] = np.inf, None
    plant.write_parquet(tmp_path / "in.parquet")
    result = run(
        "score", PUMPS, tmp_path / "in.parquet", "-o", tmp_path / "out.parquet", "--report"
    )
    assert result.returncode == 0, result.stderr
    verdict = open_report(page, tmp_path / "out-report.html")
    assert "blamed most is vibration" in verdict
    assert f"By asset: {HOSTILE}, with 25.0% of the rows" in verdict
    assert page.locator(".plot").count() == 3 + 6
    assert "centre of the flagged" in page.locator("#scatter").text_content()


def test_a_report_with_nothing_flagged_and_no_times_still_opens(page, tmp_path):
    simulate(10).drop("time").write_csv(tmp_path / "in.csv")
    run(
        "score",
        PUMPS,
        tmp_path / "in.csv",
        "-o",
        tmp_path / "out.csv",
        "--report",
        "--threshold",
        1e9,
    )
    assert open_report(page, tmp_path / "out-report.html").startswith("0 of 40 rows are flagged")


def test_planted_vehicles_are_singled_out_and_tags_reach_the_events(page, redis, name, tmp_path):
    log, planted = session_log(vehicles=300, days=30, bad=4)
    log.write_csv(tmp_path / "log.csv")
    days, model = tmp_path / "days.csv", tmp_path / "fleet.onnx"
    assert run("sessions", tmp_path / "log.csv", "--keep", "client", "-o", days).returncode == 0
    train(days, false_alarm_rate=0.02, steps=300).save(model)
    run("score", model, days, "-o", tmp_path / "out.csv", "--report")
    open_report(page, tmp_path / "out-report.html")
    assert (
        set(page.locator("table.groups").first.locator(".marked .words").all_inner_texts())
        == planted
    )

    with Service(redis, name=name, model=model) as service:
        service.post("/v1/records", daily_features(log, keep=["client"]).write_json())
        service.drained()
        [event] = service.client.events(last=1)
        assert event["tags"] == {"client": event["asset"] % 12}


def test_chance_alone_singles_out_no_group():
    random = np.random.default_rng(0)
    groups = rank_groups(
        pl.Series(random.integers(0, 2000, 100_000)), random.random(100_000) < 0.02
    )
    assert not any(group.is_overrepresented for group in groups)
