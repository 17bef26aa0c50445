"""Java's HttpClient, curl and nginx, each with its stock settings."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import polars as pl
import pytest
from playwright.sync_api import expect

from latentwatch import Client
from latentwatch_service.storage.private_redis import free_port
from tests.records import FAULTY, HEALTHY, numbered
from tests.rig import ADMIN_TOKEN, Service, wait_for
from tests.service.test_connections import connected, request

JAVA = """
import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.*;
import java.net.http.HttpRequest.BodyPublishers;
import java.util.List;

class Send {
  public static void main(String[] given) throws Exception {
    var client = HttpClient.newHttpClient();
    for (int at = 1; at < given.length; at += 3) {
      var bytes = given[at + 2].getBytes();
      var chunked = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(bytes));
      for (var body : List.of(BodyPublishers.ofByteArray(bytes), chunked)) {
        var request = HttpRequest.newBuilder(URI.create(given[at + 1]))
            .header("Authorization", "Bearer " + given[0]).method(given[at], body).build();
        System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
      }
    }
  }
}
"""
NGINX = """
daemon off; master_process off; pid pid; events {}
http {
  access_log off; client_body_temp_path a; proxy_temp_path b;
  fastcgi_temp_path c; uwsgi_temp_path d; scgi_temp_path e;
  server { listen 127.0.0.1:%d; location / { proxy_pass %s; } }
  server { listen 127.0.0.1:%d; return 200 "another site"; }
}
"""


def program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not path and not os.environ.get("CI"):
        pytest.skip(f"{name} is not on PATH")
    return path


def calls(service):
    """Method, URL and body, with a part of the reply."""
    records = json.dumps(numbered(HEALTHY, 300))
    return [
        ("POST", f"{service.url}/v1/records", records, '"accepted":300'),
        ("POST", f"{service.url}/v1/score", json.dumps(FAULTY), '"is_anomaly":[true]'),
        ("PUT", f"{service.url}/v1/admin/threshold", '{"threshold": 1.5}', '"threshold":1.5'),
    ]


def test_javas_default_client_is_understood(service, tmp_path):
    (source := tmp_path / "Send.java").write_text(JAVA)
    arguments = [part for call in calls(service) for part in call[:3]]
    replies = subprocess.check_output([program("java"), source, ADMIN_TOKEN, *arguments], text=True)
    expected = [call[3] for call in calls(service) for _ in ("fixed", "chunked")]
    for reply, part in zip(replies.splitlines(), expected, strict=True):
        assert part in reply


@pytest.mark.parametrize("framing", [[], ["-H", "Transfer-Encoding: chunked"]])
def test_curl_that_offers_http2_is_understood(service, framing):
    curl = [program("curl"), "-s", "--noproxy", "*", "--http2", "--oauth2-bearer", ADMIN_TOKEN]
    for method, url, body, part in calls(service):
        command = [*curl, *framing, "-X", method, url, "-d", body]
        assert part in subprocess.check_output(command, text=True)


def test_offers_to_upgrade_may_be_split_pipelined_or_last_and_are_authenticated(service):
    offer = "Connection: Upgrade\r\nUpgrade: h2c\r\n"
    one, foreign, last = (
        request("/v1/score", FAULTY, offer + more)
        for more in ("", "Origin: http://example.com\r\n", "Connection: close\r\n")
    )
    with connected(service) as (send, reply):
        for byte in one:
            send(bytes([byte]))
        send(one + foreign + request("/v1/score", FAULTY) + last)
        assert [reply()[0] for _ in range(5)] == [200, 200, 403, 200, 200]
        assert reply() is None


@contextmanager
def nginx(service, folder):
    """The port of a proxy for the service, and that of another site."""
    port, other = free_port(), free_port()
    (folder / "nginx.conf").write_text(NGINX % (port, service.url, other))
    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False))
            yield port, other
        finally:
            process.kill()


@pytest.fixture(scope="module")
def browser(chromium):
    """`*.test` names lead to this machine, but the browser treats them as a LAN's plain HTTP."""
    rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    path = shutil.which("chromium") or shutil.which("google-chrome")
    options = [rules, "--no-proxy-server", "--disable-background-networking"]
    with chromium.browser_type.launch(executable_path=path, args=options) as browser:
        yield browser


@pytest.mark.parametrize("token", [None, "api"])
def test_behind_nginx_the_dashboard_works_and_foreign_pages_stay_out(
    redis, name, tmp_path, browser, token
):
    post = (
        "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(x => x.status)"
    )
    read = "url => fetch(url).then(() => 'read', () => 'blocked')"
    with (
        Service(redis, *(["--api-token", token] if token else []), name=name) as service,
        nginx(service, tmp_path) as (port, other),
    ):
        for threshold, host in enumerate(["127.0.0.1", "plant.test"], 2):
            with browser.new_page() as page:
                page.goto(url := f"http://{host}:{port}")
                if token:
                    page.get_by_label("API token").fill(token)
                    page.keyboard.press("Enter")
                expect(page.locator("#figures")).to_contain_text("CPU")
                page.locator("#value").fill(str(threshold))
                page.locator("#apply").click()
                page.get_by_label("admin token").fill(ADMIN_TOKEN)
                page.keyboard.press("Enter")
                wait_for(lambda wanted=threshold: service.client.threshold() == wanted)

                for site in (host, "foreign.test"):
                    page.goto(f"http://{site}:{other}")
                    page.evaluate(post, [f"{url}/v1/records", json.dumps(FAULTY)])
                    assert page.evaluate(read, f"{url}/v1/status") == "blocked"
        with browser.new_page() as page:  # as after DNS rebinding
            page.goto(f"http://foreign.test:{port}/healthz")
            assert page.evaluate(post, ["/v1/records", json.dumps(FAULTY)]) in (401, 403)
        assert service.drained()["records_scored"] == 0


def test_the_client_keeps_under_the_body_limit_of_nginx(service, tmp_path):
    names = {"asset": "é" * 250, "id": "x" * 250}
    with nginx(service, tmp_path) as (port, _), Client(f"http://127.0.0.1:{port}") as client:
        assert client.send([HEALTHY | {"note": "x" * 3000}] * 1000).accepted == 1000
        assert client.send(pl.DataFrame([HEALTHY | names] * 2048)).accepted == 2048
