"""OPC UA, through asyncua's server in a process of its own."""

import csv
import re
import shutil
import signal
import ssl
import time
from datetime import datetime
from itertools import pairwise

import pytest
import trustme

from latentwatch import LatentwatchError
from latentwatch.connectors.address import Certificates, read_address
from latentwatch.connectors.opcua.certificates import verify_server
from tests.connectors.plant import SENSORS, Connector, OpcUaServer
from tests.proxy import Proxy
from tests.rig import Service, run, wait_for


def mapping(folder, asset="pump-1"):
    rows = [f"ns=2;s={asset}.{name},{asset},{name}" for name in SENSORS]
    (folder / "nodes.csv").write_text("\n".join(["node,asset,sensor", *rows]))
    return "--nodes", folder / "nodes.csv"


@pytest.fixture(scope="module")
def server():
    """Each test changes the values of another pump."""
    with OpcUaServer() as server:
        yield server.says("ready")


def test_the_list_of_nodes_is_a_mapping_and_bad_nodes_are_named(server, recorder, tmp_path):
    listed = run("connect", server.url, "--list", "--data-dir", tmp_path).stdout
    rows = {row.pop("path"): row for row in csv.DictReader(listed.splitlines())}
    flow = {"node": "ns=2;s=pump-3.flow", "asset": "pump-3", "sensor": "flow", "value": "7.0"}
    assert rows["pump-3/flow"] == flow
    assert (rows["pump-3/Note"]["sensor"], rows["pump-3/Note"]["value"]) == ("", r"'=a\x1b[31m")
    more = "ns=2;s=Typo,pump-4,flow\nnsu=urn:plant;s=pump-3.speed,pump-4,speed\n"
    more += "ns=2;s=pump-3.current,pump-4,curent\n"
    (nodes := tmp_path / "nodes.csv").write_text(listed + more)
    with Connector(server.url, recorder, tmp_path, "--nodes", nodes) as tool:
        tool.says("ns=2;s=Typo for pump-4 flow (BadNodeIdUnknown)")
        tool.says("not among the model's sensors. The first: curent")
        wait_for(lambda: recorder.values("flow", "pump-3") and recorder.values("speed", "pump-4"))
        assert abs(recorder.times("flow", "pump-3")[0] - time.time()) < 60  # not 2020
    nodes.write_text("node,asset,sensor\nns=2;s=Typo,pump-4,flow")
    options = "--nodes", nodes, "--url", recorder.url, "--data-dir", tmp_path
    result = run("connect", server.url, *options)
    assert result.returncode == 2 and "ns=2;s=Typo" in result.stderr


def test_no_change_is_lost_or_doubled_while_the_session_is_kept(server, recorder, tmp_path):
    options = *mapping(tmp_path), "--heartbeat", 0

    def change(first, last):
        server.write(*[("pump-1.flow", n, start + n / 1000) for n in range(first, last)])

    with (
        Proxy(server.port) as proxy,
        Connector(proxy.url.replace("redis", "opc.tcp"), recorder, tmp_path, *options) as tool,
    ):
        tool.says("Subscribed")
        start = time.time()
        change(100, 200)
        tool.stop(signal.SIGKILL)
        change(200, 300)
        tool.start()
        wait_for(lambda: 299 in recorder.values("flow"))
        tool.process.send_signal(signal.SIGSTOP)
        change(300, 400)
        proxy.cut()
        tool.process.send_signal(signal.SIGCONT)
        wait_for(lambda: 399 in recorder.values("flow"))
        assert tool.stop() == 0
        change(400, 500)
        tool.start()
        wait_for(lambda: 499 in recorder.values("flow"))
        assert recorder.values("flow") == list(range(100, 500))
        times = [start + n / 1000 for n in range(100, 500)]
        assert recorder.times("flow") == pytest.approx(times, abs=1e-5, rel=0)
        assert "gaps" not in tool.log


def test_unchanged_values_are_repeated_by_the_sources_clock(server, recorder, tmp_path):
    behind = 3600
    with Connector(server.url, recorder, tmp_path, *mapping(tmp_path, "pump-2")) as tool:
        wait_for(lambda: recorder.values("speed", "pump-2"))
        moment = time.time() - behind
        server.write(("pump-2.flow", 8, moment), ("pump-2.current", 1, moment, "BadSensorFailure"))

        def repeats():
            return [x for x in recorder.times("speed", "pump-2") if x < moment + behind / 2]

        wait_for(lambda: len(repeats()) >= 3)
        tool.restart(signal.SIGKILL)
        count = len(repeats())
        wait_for(lambda: len(repeats()) >= count + 5)
        times = repeats()
        assert times[0] == pytest.approx(moment, abs=1e-5, rel=0)
        assert times[-1] < time.time() - behind
        assert min(b - a for a, b in pairwise(times)) == pytest.approx(0.2, abs=1e-4)
        current = recorder.about("current", "pump-2")
        assert [record for record in current if "quality" in record] == current[-1:]
        assert current[-1]["quality"] == "BadSensorFailure"


def test_a_dead_server_is_silent_and_an_unchanged_value_is_not(redis, name, tmp_path):
    def silences():
        return [x["state"] for x in service.client.incidents() if x["kind"] == "silent"]

    with (
        OpcUaServer() as server,
        Service(redis, name=name) as service,
        Connector(server.url, service, tmp_path, *mapping(tmp_path)) as tool,
    ):
        service.client.set_rules(silent_seconds=3)
        wait_for(lambda: service.status()["records_scored"] >= 5, 60)
        assert silences() == []
        server.stop(signal.SIGKILL)
        wait_for(lambda: silences() == ["opened"])
        server.start()
        wait_for(lambda: silences() == ["opened", "closed"], 60)
        tool.says("the server did not keep the subscription")


def test_an_authority_vouches_only_for_the_host_that_it_named(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(trust := tmp_path / "ca.pem")
    address = read_address("opc.tcp://plc.example", certificates=Certificates(trust))

    def issued(issuer, host, **dates):
        pem = issuer.issue_cert(host, **dates).cert_chain_pems[0].bytes()
        return ssl.PEM_cert_to_DER_cert(pem.decode())

    good = issued(authority, "plc.example")
    assert verify_server(address, good + b"its chain", tmp_path) == good
    for certificate, cause in (
        (issued(authority, "other.example"), "not trusted"),
        (issued(trustme.CA(), "plc.example"), "not trusted"),
        (issued(authority, "plc.example", not_after=datetime(2020, 1, 1)), "valid only"),
    ):
        with pytest.raises(LatentwatchError, match=cause):
            verify_server(address, certificate, tmp_path)


def test_encryption_and_a_password(recorder, tmp_path):
    nodes, env = mapping(tmp_path), {"LATENTWATCH_SOURCE_PASSWORD": "open-sesame"}
    shared = *nodes, "--url", recorder.url, "--data-dir", tmp_path
    with OpcUaServer("--secure", tmp_path, "--password", "open-sesame") as server:
        url = server.says("ready").url.replace("//", "//anna:wrong-word@")
        untrusted = run("connect", url, *shared)
        assert untrusted.returncode == 2
        trust = "--trust", re.search(r"--trust (\S+)", untrusted.stderr)[1]
        refused = run("connect", url, *shared, *trust)
        assert refused.returncode == 2 and "check --username" in refused.stderr
        assert "wrong-word" not in untrusted.stderr + refused.stderr + refused.stdout
        options = *nodes, *trust, "--username", "anna", "--heartbeat", 0
        with Connector(server.url, recorder, tmp_path, *options, env=env) as tool:
            tool.says("security: SignAndEncrypt")
            tool.stop(signal.SIGKILL)
            server.write(("pump-1.flow", 1, time.time()), ("pump-1.flow", 2, time.time() + 0.01))
            tool.start()
            wait_for(lambda: recorder.values("flow") == [1, 2])
            assert "open-sesame" not in tool.log


def test_login_by_certificate(recorder, tmp_path):
    user = tmp_path / "user.der"
    with OpcUaServer("--secure", tmp_path, "--user", user) as server:
        options = *mapping(tmp_path), "--trust", tmp_path / "server.der", "--heartbeat", 0
        url = server.says("ready").url
        refused = run("connect", url, *options, "--url", recorder.url, "--data-dir", tmp_path)
        assert refused.returncode == 2
        own = re.search(r"trust the connector's certificate, (\S+)", refused.stderr)[1]
        shutil.copy(own, user)
        with Connector(url, recorder, tmp_path, *options) as tool:
            tool.says("security: SignAndEncrypt")
            tool.stop(signal.SIGKILL)
            server.write(("pump-1.flow", 1, time.time()), ("pump-1.flow", 2, time.time() + 0.01))
            tool.start()
            wait_for(lambda: recorder.values("flow") == [1, 2])
