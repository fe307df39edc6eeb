"""librdkafka's security settings, translated for faust's own Kafka client."""

import base64
import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path

import aiohttp
from aiokafka.abc import AbstractTokenProvider
from faust.auth import Credentials, GSSAPICredentials, OAuthCredentials, SASLCredentials, SSLCredentials

from adloom.schemas.errors import AdloomError

_PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_TOKEN_TIMEOUT_S = 10


def faust_credentials(client: Mapping[str, str]) -> Credentials | None:
    protocol = client.get("security.protocol", "plaintext").upper()
    context = _tls_context(client) if protocol.endswith("SSL") else None
    if not protocol.startswith("SASL"):
        return SSLCredentials(context) if context else None
    mechanism = client.get("sasl.mechanism", client.get("sasl.mechanisms", "GSSAPI")).upper()
    if mechanism == "GSSAPI":
        service = client.get("sasl.kerberos.service.name", "kafka")
        return GSSAPICredentials(kerberos_service_name=service, ssl_context=context)
    if mechanism == "OAUTHBEARER":
        return OAuthCredentials(oauth_cb=_OAuthTokens(client), ssl_context=context)
    if mechanism not in _PASSWORD_MECHANISMS:
        raise AdloomError(
            f"Workers cannot use sasl.mechanism {mechanism}: "
            f"set it to {', '.join(_PASSWORD_MECHANISMS)}, OAUTHBEARER or GSSAPI in [kafka.client]."
        )
    return SASLCredentials(
        username=client.get("sasl.username"),
        password=client.get("sasl.password"),
        mechanism=mechanism,
        ssl_context=context,
    )


class _OAuthTokens(AbstractTokenProvider):  # type: ignore[misc]
    """OAuth's client credentials grant, as librdkafka makes it. Each connection gets a new token."""

    def __init__(self, client: Mapping[str, str]) -> None:
        def setting(name: str) -> str:
            return client.get(f"sasl.oauthbearer.{name}", "")

        needed = ("token.endpoint.url", "client.id", "client.secret")
        if setting("method").lower() != "oidc" or not all(map(setting, needed)):
            raise AdloomError(
                "Workers get OAUTHBEARER tokens only with a client's secret: set sasl.oauthbearer.method to "
                f"oidc, and its {', '.join(needed)}, in [kafka.client]."
            )
        self._url = setting("token.endpoint.url")
        self._login = base64.b64encode(f"{setting('client.id')}:{setting('client.secret')}".encode()).decode()
        self._form = {"grant_type": "client_credentials"}
        if scope := setting("scope"):
            self._form["scope"] = scope
        pairs = (pair.partition("=") for pair in setting("extensions").split(",") if pair)
        self._extensions = {name.strip(): value.strip() for name, _, value in pairs}
        self._trust = _authorities(client, "https")

    async def token(self) -> str:
        headers = {"Authorization": f"Basic {self._login}"}
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TOKEN_TIMEOUT_S)) as session,
                session.post(self._url, data=self._form, headers=headers, ssl=self._trust) as response,
            ):
                if not response.ok:
                    raise ConnectionError(f"The OAuth server gave no token (HTTP {response.status}).")
                return str((await response.json(content_type=None))["access_token"])
        except (aiohttp.ClientError, ValueError, KeyError, TypeError) as error:
            # The client connects again after an OSError. The error's own text may quote the headers.
            raise ConnectionError(f"The OAuth server gave no token ({type(error).__name__}).") from None

    def extensions(self) -> dict[str, str]:
        return self._extensions


def _tls_context(client: Mapping[str, str]) -> ssl.SSLContext:
    if "ssl.keystore.location" in client:
        raise AdloomError(
            "Workers cannot read ssl.keystore.location: "
            "give PEM files as ssl.certificate.location and ssl.key.location in [kafka.client]."
        )
    try:
        context = _trust(client)
        _identify(context, client)
    except OSError as error:
        raise AdloomError(
            f"Cannot load the TLS certificates ({error}): check the ssl.* settings in [kafka.client]."
        ) from error
    return context


def _authorities(client: Mapping[str, str], within: str) -> ssl.SSLContext:
    location = client.get(f"{within}.ca.location", "probe")
    if location == "probe":
        context = ssl.create_default_context(cadata=client.get(f"{within}.ca.pem"))
    elif Path(location).is_dir():
        context = ssl.create_default_context(capath=location)
    else:
        context = ssl.create_default_context(cafile=location)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # accept the certificates that librdkafka accepts
    return context


def _trust(client: Mapping[str, str]) -> ssl.SSLContext:
    context = _authorities(client, "ssl")
    if revoked := client.get("ssl.crl.location"):
        context.load_verify_locations(revoked)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    if ciphers := client.get("ssl.cipher.suites"):
        context.set_ciphers(ciphers)
    if client.get("ssl.endpoint.identification.algorithm", "https").lower() == "none":
        context.check_hostname = False
    if client.get("enable.ssl.certificate.verification", "true").lower() in ("false", "f", "0"):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _identify(context: ssl.SSLContext, client: Mapping[str, str]) -> None:
    """Loads the client's own certificate and key, each given as a file or as text."""
    parts = [
        Path(client[f"{name}.location"]).read_text()
        if f"{name}.location" in client
        else client.get(f"{name}.pem")
        for name in ("ssl.certificate", "ssl.key")
    ]
    if any(parts):
        # Python loads keys only from files; this one is private to the user and gone at once.
        with tempfile.NamedTemporaryFile("w") as chain:
            chain.write("\n".join(filter(None, parts)))
            chain.flush()
            context.load_cert_chain(chain.name, password=client.get("ssl.key.password", ""))
