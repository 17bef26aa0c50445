"""A real broker, a real OPC UA server, the connector's process, and a service that takes notes."""

import getpass
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Client as Connection
from pathlib import Path

from paho.mqtt.publish import multiple

from tests.rig import COMMAND, ROOT, end, launch, reserve_port, wait_for

SENSORS = ["speed", "flow", "pressure", "current", "temperature", "vibration"]
MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")


def seconds(time):
    return datetime.fromisoformat(time).timestamp()


class Process:
    """A process that can be stopped and started again with the same command line."""

    def __init__(self, command, **options):
        self._command, self._options = list(map(str, command)), options
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self.start()

    def start(self):
        self._start = len(self.log)
        self.process = launch(self._command, stdout=self._log, stderr=self._log, **self._options)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        code = self.process.wait(30)
        end(self.process)
        return code

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        self.start()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def says(self, text):
        """Wait until it has printed this since it last started."""
        wait_for(lambda: self.process.poll() is not None or text in self.log[self._start :], 60)
        assert text in self.log[self._start :], self.log
        return self

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        end(self.process)
        if kind:
            print(self.log[-4000:])
        self._log.close()


class Connector(Process):
    def __init__(self, source, service, folder, *options, env=None):
        arguments = "connect", source, "--url", service.url, "--data-dir", folder, *options
        super().__init__([*COMMAND, *arguments], env=os.environ | (env or {}))


class Mosquitto(Process):
    def __init__(self, folder, *settings):
        self.port = reserve_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        lines = [f"user {getpass.getuser()}", "persistence true", f"persistence_location {folder}/"]
        lines += ["set_tcp_nodelay true", f"listener {self.port} 127.0.0.1", "allow_anonymous true"]
        (config := folder / "mosquitto.conf").write_text("\n".join([*lines, *settings, ""]))
        super().__init__([MOSQUITTO, "-c", config])

    def start(self):
        super().start()
        self.says(" running")

    def publish(self, *messages, qos=1, retain=False):
        """Each message is a topic and a payload. Returns when the broker has them."""
        texts = [(x, y if isinstance(y, bytes | str) else json.dumps(y)) for x, y in messages]
        multiple([(*text, qos, retain) for text in texts], "127.0.0.1", self.port)


class OpcUaServer(Process):
    """Has the nodes `ns=2;s=ASSET.SENSOR`. See `opcua_server.py` for the options."""

    def __init__(self, *options):
        self.port, self._control_port = reserve_port(), reserve_port()
        self.url = f"opc.tcp://127.0.0.1:{self.port}"
        program = sys.executable, "-m", "tests.connectors.opcua_server"
        super().__init__([*program, self.port, self._control_port, *options], cwd=ROOT)

    def write(self, *changes):
        """Each change is a node's name, a value, the source's time and perhaps a status name."""
        self.says("ready")
        with Connection(("127.0.0.1", self._control_port)) as control:
            control.send(changes)
            control.recv()


class RecordingService:
    """Answers as the service does, and keeps the records. `lose_replies` makes it hang up."""

    def __init__(self, period=None):
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.status = {"detector": "pumps", "sensors": SENSORS, "period": period}
        self.records, self.bodies, self.repeats = [], {}, 0
        self.lose_replies, self._server = False, None

    def start(self):
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply(200, service.status)

            def do_POST(self):
                length, key = int(self.headers["content-length"]), self.headers["idempotency-key"]
                if len(body := self.rfile.read(length)) < length:
                    return
                if key in service.bodies:
                    service.repeats += 1
                else:
                    service.bodies[key] = body
                    service.records += json.loads(body)
                if service.bodies[key] != body:
                    self.reply(409, {"detail": "this key was used for another body"})
                elif not service.lose_replies:
                    self.reply(202, {"accepted": len(json.loads(body)), "rejected": []})

            def reply(self, status, content):
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(json.dumps(content).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def about(self, sensor, asset="pump-1"):
        """The records that hold a sensor, in the order in which they came."""
        own = (record for record in list(self.records) if record.get("asset") == asset)
        return [record for record in own if sensor in (*record, record.get("sensor"))]

    def values(self, sensor, asset="pump-1"):
        return [record.get(sensor, record.get("value")) for record in self.about(sensor, asset)]

    def times(self, sensor, asset="pump-1"):
        return [seconds(record["time"]) for record in self.about(sensor, asset)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
