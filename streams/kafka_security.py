"""librdkafka's security settings, translated for faust's own Kafka client."""

import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path

from faust.auth import Credentials, GSSAPICredentials, SASLCredentials, SSLCredentials

from adloom.schemas.errors import AdloomError

_PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


def faust_credentials(client: Mapping[str, str]) -> Credentials | None:
    protocol = client.get("security.protocol", "plaintext").upper()
    context = _tls_context(client) if protocol.endswith("SSL") else None
    if not protocol.startswith("SASL"):
        return SSLCredentials(context) if context else None
    mechanism = client.get("sasl.mechanism", client.get("sasl.mechanisms", "GSSAPI")).upper()
    if mechanism == "GSSAPI":
        service = client.get("sasl.kerberos.service.name", "kafka")
        return GSSAPICredentials(kerberos_service_name=service, ssl_context=context)
    if mechanism not in _PASSWORD_MECHANISMS:
        raise AdloomError(
            f"Workers cannot use sasl.mechanism {mechanism}: "
            f"set it to {', '.join(_PASSWORD_MECHANISMS)} or GSSAPI in [kafka.client]."
        )
    return SASLCredentials(
        username=client.get("sasl.username"),
        password=client.get("sasl.password"),
        mechanism=mechanism,
        ssl_context=context,
    )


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


def _trust(client: Mapping[str, str]) -> ssl.SSLContext:
    location = client.get("ssl.ca.location", "probe")
    if location == "probe":
        context = ssl.create_default_context(cadata=client.get("ssl.ca.pem"))
    elif Path(location).is_dir():
        context = ssl.create_default_context(capath=location)
    else:
        context = ssl.create_default_context(cafile=location)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # accept the certificates that librdkafka accepts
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
