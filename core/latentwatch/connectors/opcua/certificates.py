"""The connector's own OPC UA certificate, and the check of the server's."""

import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from asyncua.crypto import cert_gen
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from latentwatch.connectors.address import Address
from latentwatch.disk import replacing
from latentwatch.errors import LatentwatchError

VALID_DAYS = 3650

DER = serialization.Encoding.DER


def own_certificate(address: Address, folder: Path) -> tuple[Path, Path]:
    """The certificate and key that were given, or else a pair that is made once."""
    given = address.certificates
    if given.certificate and given.key:
        return given.certificate, given.key
    certificate, key = folder / "opcua-client.der", folder / "opcua-client-key.pem"
    if not certificate.exists():
        private, host = cert_gen.generate_private_key(), socket.gethostname()
        names = [x509.UniformResourceIdentifier(f"urn:{host}:latentwatch"), x509.DNSName(host)]
        made = cert_gen.generate_self_signed_app_certificate(
            private, "latentwatch", {}, names, [ExtendedKeyUsageOID.CLIENT_AUTH], VALID_DAYS
        )
        with replacing(key) as draft:
            draft.touch(0o600)
            draft.write_bytes(cert_gen.dump_private_key_as_pem(private))
        with replacing(certificate) as draft:
            draft.write_bytes(made.public_bytes(DER))
    return certificate, key


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        content = path.read_bytes()
        if b"-----BEGIN" in content:
            return x509.load_pem_x509_certificates(content)
        return [x509.load_der_x509_certificate(content)]
    except (OSError, ValueError):
        raise LatentwatchError(f"cannot read {path}; give a certificate in PEM or DER") from None


def read_key(path: Path) -> bytes:
    """As DER."""
    try:
        content = path.read_bytes()
        is_pem = b"-----BEGIN" in content
        load = serialization.load_pem_private_key if is_pem else serialization.load_der_private_key
        return load(content, None).private_bytes(
            DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    except (OSError, TypeError, ValueError):
        raise LatentwatchError(
            f"cannot read {path}; give a private key in PEM or DER, with no passphrase"
        ) from None


def application_uri(certificate: x509.Certificate) -> str | None:
    """Servers refuse a client that names itself otherwise than its certificate does."""
    with suppress(x509.ExtensionNotFound):
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return next(iter(names.get_values_for_type(x509.UniformResourceIdentifier)), None)
    return None


def first_of(chain: bytes) -> bytes:
    """A server may send its authorities' certificates after its own. DER gives the length."""
    return chain[: int.from_bytes(chain[2:4]) + 4]


def verify_server(address: Address, chain: bytes, folder: Path) -> bytes:
    """Returns the server's certificate, if it is trusted, or its issuer is."""
    content = first_of(chain)
    try:
        server = x509.load_der_x509_certificate(content)
    except ValueError:
        raise LatentwatchError(
            f"{address} offers no usable certificate; check its security settings"
        ) from None
    if address.certificates.insecure:
        return content
    trusted = read_certificates(address.certificates.trust) if address.certificates.trust else []
    if server in trusted or any(_is_issued(server, x, address.host) for x in trusted):
        if not server.not_valid_before_utc <= datetime.now(UTC) <= server.not_valid_after_utc:
            raise LatentwatchError(
                f"the certificate of {address} is valid only from "
                f"{server.not_valid_before_utc:%Y-%m-%d} to {server.not_valid_after_utc:%Y-%m-%d}; "
                "renew it, or check this machine's clock"
            )
        return content
    thumbprint = server.fingerprint(hashes.SHA256()).hex()
    saved = folder / f"opcua-server-{thumbprint[:12]}.der"
    with replacing(saved) as draft:
        draft.write_bytes(content)
    raise LatentwatchError(
        f"the certificate of {address} is not trusted, or was made for another host. Its SHA-256 "
        f"fingerprint is {thumbprint}; if the server shows the same, give --trust {saved}"
    )


def _is_issued(server: x509.Certificate, authority: x509.Certificate, host: str) -> bool:
    """An authority vouches for many servers, so the certificate must also name this host."""
    try:
        server.verify_directly_issued_by(authority)
        names = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (InvalidSignature, TypeError, ValueError, x509.ExtensionNotFound):
        return False
    return host in {str(name.value).lower() for name in names}
