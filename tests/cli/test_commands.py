import json
import re
import socket
import subprocess
import sys

import polars as pl
import pytest

from latentwatch.simulator import example_faults, simulate
from latentwatch_service.storage.private_redis import free_port
from tests.rig import ADMIN_TOKEN, PUMPS, Service, run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    plant = simulate(300, faults=example_faults(300), seed=1)
    plant.write_csv(folder / "plant.csv")
    plant.drop("flow").write_csv(folder / "no-flow.csv")
    (folder / "damaged.onnx").write_bytes(PUMPS.read_bytes()[:5000])
    (folder / "empty.csv").touch()
    return folder


def test_train_inspect_and_score_work_on_a_raw_logger_file(public_data, tmp_path):
    data, model = public_data / "logs" / "skab_valve.csv", tmp_path / "valve.onnx"
    trained = run("train", data, "-o", model, "--steps", 200, "--bottleneck", "1,3")
    assert trained.returncode == 0, trained.stderr
    assert "chosen" in trained.stdout
    assert "'anomaly': looks like a label" in trained.stderr

    about = json.loads(run("inspect", model, "--json").stdout)
    assert len(about["sensors"]) == 8
    assert [point["bottleneck"] for point in about["sweep"]] == [1, 3]
    assert {"bottleneck", "threshold", "score_kind"} <= about.keys()

    reading = json.loads(run("inspect", data, "--json").stdout)
    assert (reading["time_column"], list(reading["sensors"])) == ("datetime", about["sensors"])
    assert run("score", model, data, "-o", tmp_path / "scores.parquet").returncode == 0
    assert len(pl.read_parquet(tmp_path / "scores.parquet")) == reading["rows"]


def test_score_writes_a_row_for_every_row_and_keeps_text_from_becoming_a_formula(model, tmp_path):
    plant = simulate(10, pumps=1).with_columns(pl.col("flow").cast(str), asset=pl.lit("=1+1"))
    plant[3, "flow"] = "Bad"
    plant.write_csv(tmp_path / "in.csv", separator=";", decimal_comma=True, include_bom=True)
    result = run("score", PUMPS, tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--threshold", 0)
    assert "1 cells cannot be read, such as 'Bad' in 'flow'" in result.stderr
    scored = pl.read_csv(tmp_path / "out.csv")
    assert scored["is_anomaly"].all()
    assert scored["missing"].to_list() == [None] * 3 + ["flow"] + [None] * 6
    assert scored["score"].to_numpy() == pytest.approx(model.score(plant).score, 1e-5, nan_ok=True)
    assert set(scored["asset"]) == {"'=1+1"}


def test_send_tail_and_threshold_talk_to_a_service(service, folder, model):
    env = {"LATENTWATCH_URL": service.url, "LATENTWATCH_ADMIN_TOKEN": ADMIN_TOKEN}
    assert run("send", folder / "plant.csv", env=env).stdout == "1,200 records accepted.\n"
    service.drained()
    lines = run("tail", "--all", "--no-follow", env=env).stdout.splitlines()
    assert len(lines) == model.score(folder / "plant.csv").is_anomaly.sum()
    assert any(re.search(r"pump-1 +score .* vibration", line) for line in lines)
    assert run("threshold", 2.5, env=env).stdout == run("threshold", env=env).stdout == "2.5\n"
    for value in ("-1", "nan"):
        refused = run("threshold", value, env=env)
        assert (refused.returncode, "threshold: " in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train absent.csv -o m.onnx", "absent.csv does not exist"),
        ("train empty.csv -o m.onnx", "empty.csv"),
        ("train plant.csv -o plant.csv", "must end in .onnx"),
        ("train plant.csv -o m.onnx --bottleneck two", "whole numbers"),
        ("score damaged.onnx plant.csv -o out.csv", "damaged.onnx: it is damaged"),
        ("score {model} no-flow.csv -o out.csv", "no column 'flow'"),
        ("score {model} plant.csv -o plant.csv", "is also an input"),
        ("score {model} plant.csv -o out.csv --threshold nan", "threshold must be"),
        ("serve absent.onnx", "cannot read absent.onnx"),
        ("serve {model} --port {busy}", "Address already in use"),
        (
            "serve {model} --port 0 --redis redis://:hush@127.0.0.1:{free}",
            "cannot use Redis at 127",
        ),
        ("serve {model} --port 0 --redis nonsense", "Redis URL cannot be read"),
        ("serve {model} --host 0.0.0.0", "needs an API token"),
        ("send plant.csv --port {free}", "cannot reach the service"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_touches_no_file(folder, arguments, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with socket.create_server(("127.0.0.1", 0)) as busy:
        words = arguments.format(model=PUMPS, busy=busy.getsockname()[1], free=free_port()).split()
        result = run(*words, cwd=folder, env={"LATENTWATCH_ADMIN_TOKEN": ADMIN_TOKEN})
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert message in line
    assert "hush" not in line
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_help_imports_nothing_heavy():
    program = "import sys, latentwatch_cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "polars", "onnxruntime", "torch", "fastapi", "httpx"} & set(loaded)


def test_serve_takes_its_options_from_the_environment(redis, name):
    with Service(redis, name=name, env={"LATENTWATCH_PARTITIONS": "3"}) as service:
        assert service.status()["partitions"] == 3
