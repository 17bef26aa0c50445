"""Where a broker or server is, and the credentials for it."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from latentwatch.errors import LatentwatchError

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "opc.tcp": 4840}


class UnreachableError(LatentwatchError):
    """The source does not answer. Unlike a refusal, this may pass."""


@dataclass(frozen=True)
class Certificates:
    trust: Path | None = None  # the source's certificate, or its authority's
    certificate: Path | None = None  # the connector's own
    key: Path | None = None
    insecure: bool = False  # do not verify the source's certificate

    def __post_init__(self) -> None:
        if bool(self.certificate) != bool(self.key):
            raise LatentwatchError("--certificate and --key go together; give both")
        for path in filter(None, (self.trust, self.certificate, self.key)):
            if not path.is_file():
                raise LatentwatchError(f"there is no file {path}; check the path")

    @property
    def are_given(self) -> bool:
        return bool(self.trust or self.certificate or self.insecure)


@dataclass(frozen=True)
class Address:
    """A source. As text it is the URL with no credentials."""

    scheme: str
    host: str
    port: int
    path: str
    username: str | None
    password: str | None = field(repr=False)
    certificates: Certificates

    @property
    def uses_tls(self) -> bool:
        """For a broker."""
        return self.scheme == "mqtts" or self.certificates.are_given

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"


def read_address(
    url: str,
    username: str | None = None,
    password: str | None = None,
    certificates: Certificates | None = None,
) -> Address:
    """Errors never quote the URL, since it may hold a password."""
    try:
        parts = urlsplit(url)
        port = parts.port or DEFAULT_PORTS[parts.scheme]
        if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
            raise ValueError
        if "@" in parts.path + parts.query + parts.fragment:  # part of a password
            raise ValueError
        parts.hostname.encode("idna")
    except (KeyError, ValueError):
        raise LatentwatchError(
            "write the source as mqtt://HOST:1883, mqtts://HOST:8883 or opc.tcp://HOST:4840; "
            "a password that holds / ? or # goes in LATENTWATCH_SOURCE_PASSWORD"
        ) from None
    path = parts.path if parts.path != "/" else ""
    if path and parts.scheme != "opc.tcp":
        raise LatentwatchError("a broker's URL ends with its port; give the topic with --topic")
    username = unquote(parts.username or "") or username
    password = unquote(parts.password or "") or password
    if password and not username:
        raise LatentwatchError("there is a password but no user name; give --username")
    certificates = certificates or Certificates()
    return Address(parts.scheme, parts.hostname, port, path, username, password, certificates)
