"""Mistakes on the command line, and `send --pace`."""

import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from latentwatch import LatentwatchError, simulator
from latentwatch_cli.main import app
from tests.rig import reserve_port, run

BROKER, SERVER = (f"{scheme}://127.0.0.1:{reserve_port()}" for scheme in ("mqtt", "opc.tcp"))


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["connect", "127.0.0.1"], "mqtt://HOST:1883"),
        (["connect", "mqtt://anna:hush/hush@127.0.0.1"], "LATENTWATCH_SOURCE_PASSWORD"),
        (["connect", "mqtt://anna:1#hush@127.0.0.1"], "LATENTWATCH_SOURCE_PASSWORD"),
        (["connect", BROKER], "give --topic"),
        (["connect", f"{BROKER}/plant"], "with --topic"),
        (["connect", BROKER, "--topic", "a/{tag}"], "it may hold {asset}"),
        (["connect", BROKER, "--topic", "a/#/b"], "# at its end"),
        (["connect", BROKER, "--nodes", "nodes.csv"], "--nodes is for OPC UA"),
        (["connect", BROKER, "--sparkplug", "--password", "hush"], "give --username"),
        (["connect", BROKER, "--sparkplug", "--key", "key.pem"], "give both"),
        (["connect", BROKER, "--sparkplug", "--spool-mb", "nan"], "above 0"),
        (["connect", BROKER, "--sparkplug", "--rename", "flow"], "NAME=SENSOR"),
        (["connect", BROKER, "--list"], "check the host and port"),
        (["connect", SERVER], "give --nodes"),
        (["connect", SERVER, "--nodes", "absent.csv"], "cannot read absent.csv"),
        (["simulate"], "give -o FILE"),
        (["simulate", "--mqtt", BROKER], "check the host and port"),
        (["simulate", "--mqtt", BROKER, "--pace", "0"], "above 0"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(arguments, remedy, tmp_path):
    error = (
        CliRunner().invoke(app, arguments, env={"LATENTWATCH_DATA_DIR": str(tmp_path)}).exception
    )
    assert isinstance(error, LatentwatchError)
    assert remedy in str(error) and "hush" not in str(error)


def test_a_missing_extra_is_one_message():
    program = "import sys; sys.modules['paho'] = None; import latentwatch_cli.__main__"
    command = [sys.executable, "-c", program, "connect", BROKER, "--list"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1 and "pip install '.[connect]'" in result.stderr


def test_a_service_that_refuses_at_the_start_is_an_error(service, tmp_path):
    options = "--url", service.url, "--detector", "other", "--data-dir", tmp_path
    result = run("connect", BROKER, "--sparkplug", *options)
    assert result.returncode == 2 and "404" in result.stderr


def test_a_file_is_sent_in_time_order_at_its_pace(service, tmp_path):
    table, path = simulator.simulate(61, pumps=2), tmp_path / "pumps.csv"
    table.with_columns(vibration=50.0).sort("asset").write_csv(path)
    result = run("send", path, "--pace", 60, "--url", service.url)
    assert "122 records accepted" in result.stdout, result.stderr
    service.drained()
    events = list(service.client.events())
    assert [event["time"] for event in events] == sorted(event["time"] for event in events)
    stored = [int(re.search(r"\d{13}", event["event_id"])[0]) for event in events]
    assert stored[-1] - stored[0] > 500  # of the 1000 ms, since the first request may be slow

    table.drop("time").write_csv(path)
    assert "--pace needs" in run("send", path, "--pace", 60, "--url", service.url).stderr
