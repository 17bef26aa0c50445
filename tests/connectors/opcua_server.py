"""asyncua's server on loopback, whose values another process sets."""

import argparse
import asyncio
from datetime import UTC, datetime
from multiprocessing.connection import Listener
from pathlib import Path

from asyncua import Server, ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from asyncua.crypto.permission_rules import User, UserRole
from cryptography.x509.oid import ExtendedKeyUsageOID

SENSORS = ["speed", "flow", "pressure", "current", "temperature", "vibration"]
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


class OneUser:
    def __init__(self, password):
        self._password = password

    def get_user(self, iserver, username=None, password=None, certificate=None):
        return User(UserRole.User) if (username, password) == ("anna", self._password) else None


class OneCertificate:
    def __init__(self, path):
        self._path = path

    def get_user(self, iserver, username=None, password=None, certificate=None):
        is_known = self._path.exists() and certificate == self._path.read_bytes()
        return User(UserRole.User) if is_known else None


async def serve(options):
    users = OneUser(options.password) if options.password else None
    server = Server(user_manager=OneCertificate(options.user) if options.user else users)
    await server.init()
    server.set_endpoint(f"opc.tcp://127.0.0.1:{options.port}")
    server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
    if folder := options.secure:
        files, uses = (folder / "key.pem", folder / "server.der"), [ExtendedKeyUsageOID.SERVER_AUTH]
        await setup_self_signed_certificate(*files, server.get_application_uri(), "plc", uses, {})
        await server.load_private_key(files[0])
        await server.load_certificate(files[1])
        server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
    if options.user:
        server.set_identity_tokens([ua.X509IdentityToken])
    index = await server.register_namespace("urn:plant")

    async def write(name, value, seconds, status="Good"):
        code = ua.StatusCode(getattr(ua.StatusCodes, status))
        data = ua.DataValue(ua.Variant(float(value)), code, datetime.fromtimestamp(seconds, UTC))
        await server.write_attribute_value(ua.NodeId(name, index), data)

    for asset in (f"pump-{number}" for number in range(1, options.pumps + 1)):
        pump = await server.nodes.objects.add_object(index, asset)
        await pump.add_variable(index, "Note", "=a\x1b[31m")
        for sensor in SENSORS:
            await pump.add_variable(ua.NodeId(f"{asset}.{sensor}", index), sensor, 0.0)
            await write(f"{asset}.{sensor}", 7, LONG_AGO.timestamp())
    with Listener(("127.0.0.1", options.control_port)) as listener:
        async with server:
            print("ready", flush=True)
            while True:
                with await asyncio.to_thread(listener.accept) as control:
                    for change in control.recv():
                        await write(*change)
                    control.send(None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("control_port", type=int)
    parser.add_argument("--pumps", type=int, default=3)
    parser.add_argument("--secure", type=Path, help="encrypt, with a certificate in this folder")
    parser.add_argument("--password", help="of the user anna")
    parser.add_argument("--user", type=Path, help="the only login: this certificate, in DER")
    asyncio.run(serve(parser.parse_args()))
