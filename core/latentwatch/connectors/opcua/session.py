"""Open a session with an OPC UA server, or resume the one that it still holds."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from asyncua import ua
from asyncua.client.client import Client
from asyncua.crypto import security_policies as policies
from asyncua.ua.uaerrors import UaError, UaStatusCodeError

from latentwatch.connectors.address import Address, UnreachableError
from latentwatch.connectors.opcua import certificates
from latentwatch.errors import LatentwatchError

SESSION_SECONDS = 300  # for which the server is asked to keep a session, and queue its changes
TIMEOUT_SECONDS = 10

_POLICIES = {  # the strongest last
    policy.URI: policy
    for policy in (
        policies.SecurityPolicyBasic256Sha256,
        policies.SecurityPolicyAes128Sha256RsaOaep,
        policies.SecurityPolicyAes256Sha256RsaPss,
    )
}
_USER_REFUSED = ("BadUserAccessDenied", "BadIdentityToken", "BadUserSignatureInvalid")
_CERTIFICATE_REFUSED = ("BadCertificate", "BadSecurityChecksFailed")

# The library logs a traceback for every lost connection, which the connector reports itself.
logging.getLogger("asyncua").setLevel(logging.CRITICAL)


class Session(Client):
    """asyncua's client, with what it lacks to resume a session in a new process."""

    def __init__(self, address: Address) -> None:
        super().__init__(str(address), TIMEOUT_SECONDS, watchdog_intervall=TIMEOUT_SECONDS)
        self.name = self.description = "latentwatch"
        self.is_resumed = True
        self.endpoint = ua.EndpointDescription()
        # The library takes a saved session for expired once this long has passed since it began.
        self.session_timeout = math.inf  # type: ignore[assignment]

    async def create_session(self) -> ua.CreateSessionResult:
        self.is_resumed, self.session_timeout = False, 1000 * SESSION_SECONDS
        return await super().create_session()

    def server_policy(self, token_type: ua.UserTokenType) -> ua.UserTokenPolicy:
        """The library knows the policies only from creating a session."""
        for policy in self.endpoint.UserIdentityTokens or ():
            if policy.TokenType == token_type:
                uri = policy.SecurityPolicyUri or self.endpoint.SecurityPolicyUri
                return ua.UserTokenPolicy(policy.PolicyId, token_type, SecurityPolicyUri=uri)
        return ua.UserTokenPolicy(TokenType=token_type)  # the server will refuse it

    async def leave(self) -> None:
        """Close the connection, but not the session, so that the server goes on queueing."""
        self.disconnect_socket()
        self.session_state_path = None
        await self.disconnect()


@asynccontextmanager
async def open_session(
    address: Address, folder: Path, state: Path | None = None
) -> AsyncIterator[Session]:
    """`folder` holds the certificates. With a `state` file, the session outlives the connection."""
    session, own = Session(address), None
    try:
        session.endpoint = _choose(address, await session.connect_and_get_server_endpoints())
        own = await _secure(session, address, folder)
        session.session_state_path = state
        await session.connect()
        try:
            yield session
        finally:
            await (session.leave() if state else session.disconnect())
    except (OSError, UaError, asyncio.IncompleteReadError) as error:
        raise _explained(address, error, own) from None


def _choose(address: Address, endpoints: list[ua.EndpointDescription]) -> ua.EndpointDescription:
    """No security if the server allows that and no certificate was given; else the strongest."""
    endpoints = [x for x in endpoints if (x.EndpointUrl or "").startswith("opc.tcp")]
    plain = [x for x in endpoints if x.SecurityMode == ua.MessageSecurityMode.None_]
    if plain and not address.certificates.are_given:
        return plain[0]
    if secure := [x for x in endpoints if x.SecurityPolicyUri in _POLICIES]:
        strength = list(_POLICIES).index
        return max(secure, key=lambda x: (x.SecurityMode, strength(x.SecurityPolicyUri or "")))
    names = ", ".join(uri.rpartition("#")[2] for uri in _POLICIES)
    raise LatentwatchError(f"{address} offers none of {names}; turn one on in the server")


async def _secure(session: Session, address: Address, folder: Path) -> Path | None:
    """Set the credentials. Returns the connector's certificate, if one is used."""
    endpoint = session.endpoint
    if address.username:
        session.set_user(address.username)
        session.set_password(address.password or "")
    if endpoint.SecurityMode == ua.MessageSecurityMode.None_:
        chain = endpoint.ServerCertificate  # a password may still be encrypted with it
        session.security_policy.peer_certificate = certificates.first_of(chain) if chain else None
        return None
    server = certificates.verify_server(address, endpoint.ServerCertificate or b"", folder)
    path, key_path = certificates.own_certificate(address, folder)
    certificate, key = certificates.read_certificates(path)[0], certificates.read_key(key_path)
    own = certificate.public_bytes(certificates.DER)
    session.application_uri = certificates.application_uri(certificate) or session.application_uri
    policy = _POLICIES[endpoint.SecurityPolicyUri or ""]
    await session.set_security(policy, own, key, None, server, endpoint.SecurityMode)
    tokens = {token.TokenType for token in endpoint.UserIdentityTokens or ()}
    needs_user = not address.username and ua.UserTokenType.Anonymous not in tokens
    if needs_user and ua.UserTokenType.Certificate in tokens:
        await session.load_client_certificate(own)
        await session.load_private_key(key)
    return path


def _explained(address: Address, error: Exception, own: Path | None) -> LatentwatchError:
    if not isinstance(error, UaStatusCodeError):
        cause = getattr(error, "strerror", None) or str(error) or "no answer"
        return UnreachableError(f"cannot reach {address} ({cause}); check the host and port")
    status = ua.StatusCode(error.code).name
    refusal = f"{address} answered {status}"
    trust = f"have the server trust the connector's certificate, {own}"
    if status.startswith(_USER_REFUSED):
        remedy = "check --username and LATENTWATCH_SOURCE_PASSWORD" + f", or {trust}" * bool(own)
        return LatentwatchError(f"{refusal}; {remedy}")
    if own and status.startswith(_CERTIFICATE_REFUSED):
        return LatentwatchError(f"{refusal}; {trust}")
    return UnreachableError(refusal)
