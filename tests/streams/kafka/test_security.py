"""SASL over TLS, client certificates and ACLs, on a broker of this module's own."""

import base64
import gc
import json
import logging
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import load_settings
from adloom.streams.client import Client
from adloom.streams.console import consume
from adloom.streams.intake.writer import Writer
from adloom.streams.kafka.connection import check_connection
from adloom.streams.kafka.layouts import list_layouts
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import TopicAdmin, ensure_topics
from adloom.streams.local.broker import LocalBroker
from adloom.streams.local.pipeline import Pipeline
from adloom.streams.local.processes import free_port
from adloom.streams.status import check_status
from tests.needs import require_program
from tests.streams.intake.rig import eventually

PASSWORD = "correct-horse-battery"

# The permissions that docs/kafka.md asks for.
GRANTS = {
    ResourceType.TOPIC: ["CREATE", "READ", "WRITE", "DESCRIBE_CONFIGS"],
    ResourceType.GROUP: ["READ"],
    ResourceType.TRANSACTIONAL_ID: ["WRITE"],
}


def allow(user, resource, operations):
    return [
        AclBinding(
            resource,
            "adloom.",
            ResourcePatternType.PREFIXED,
            user,
            "*",
            AclOperation[name],
            AclPermissionType.ALLOW,
        )
        for name in operations
    ]


def make_certificate(folder):
    """One self-signed certificate serves as the authority, the broker's and the client's."""
    require_program("openssl")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out cert.pem -subj /CN=adloom"
    )
    names = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    (folder / "keystore.pem").write_text((folder / "key.pem").read_text() + (folder / "cert.pem").read_text())


def add_users(address):
    admin = AdminClient({"bootstrap.servers": address})
    scram = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
    users = [UserScramCredentialUpsertion(name, scram, PASSWORD.encode()) for name in ("adloom", "reader")]
    acls = [acl for resource, names in GRANTS.items() for acl in allow("User:adloom", resource, names)]
    acls += allow("User:reader", ResourceType.TOPIC, ["READ", "DESCRIBE_CONFIGS"])
    for future in [*admin.alter_user_scram_credentials(users).values(), *admin.create_acls(acls).values()]:
        future.result()


@pytest.fixture(scope="module")
def secured(kafka_jars, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    make_certificate(folder)
    (folder / "password").write_text(PASSWORD + "\n")
    ports = {"SASL_SSL": free_port(), "SSL": free_port()}
    properties = {
        "sasl.enabled.mechanisms": "SCRAM-SHA-512,PLAIN,OAUTHBEARER",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'org.apache.kafka.common.security.plain.PlainLoginModule required user_adloom="{PASSWORD}";'
        ),
        # With no validator set, Kafka takes unsigned tokens.
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
        "listener.name.ssl.ssl.client.auth": "required",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": "cert.pem",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:CN=adloom",
    }
    with LocalBroker(folder, properties=properties, listeners=ports) as broker:
        add_users(broker.address)
        (folder / "adloom.toml").write_text(f"""
            [kafka]
            brokers = "127.0.0.1:{ports["SASL_SSL"]}"
            partitions = 1
            [kafka.client]
            security.protocol = "SASL_SSL"
            sasl.mechanism = "SCRAM-SHA-512"
            sasl.username = "adloom"
            sasl.password = {{ file = "password" }}
            ssl.ca.location = "cert.pem"
        """)
        ensure_topics(load_settings(folder))
        yield folder, ports
        broker.kill()


def changed(settings, client, **kafka):
    client = {name: value for name, value in (settings.kafka.client | client).items() if value is not None}
    return settings.model_copy(
        update={"kafka": settings.kafka.model_copy(update={"client": client, **kafka})}
    )


def assert_passes(kafka, topic, value):
    sender = Sender(kafka)
    sender.send(kafka.topic_name(topic), value)
    sender.flush()
    assert value in consume(kafka, topic, True, 30)


def test_scram_over_tls_passes_and_logs_no_secret(secured, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "adloom.librdkafka")  # a command run in this process sets its parent's
    settings = changed(load_settings(secured[0]), {"debug": "security,conf", "log_level": "7"})
    Client(settings).send_campaigns({"campaign_id": "c"})
    assert next(consume(settings.kafka, "campaigns", True, 30)) == b'{"campaign_id":"c"}'
    assert "SASL" in caplog.text
    assert PASSWORD not in caplog.text + repr(settings) + settings.model_dump_json()


class TokenServer(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        self.server.asked.add((login, *form["grant_type"], *form["scope"]))
        now = int(time.time())
        parts = [{"alg": "none"}, {"sub": "adloom", "iat": now - 60, "exp": now + 3600}]
        token = "".join(
            base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts
        )
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"access_token": token}).encode())

    def log_message(self, *_):
        pass


def test_plain_over_tls_passes(secured):
    kafka = changed(load_settings(secured[0]), {"sasl.mechanism": "PLAIN"}).kafka
    assert_passes(kafka, "dead-letters", b'"plain"')


def test_an_oauth_token_is_asked_for_with_the_clients_secret(secured):
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenServer) as server:
        server.asked = set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        oauth = {
            "method": "oidc",
            "token.endpoint.url": f"http://127.0.0.1:{server.server_port}/token",
            "client.id": "me",
            "client.secret": PASSWORD,
            "scope": "kafka",
            "extensions": "cluster=one,pool=two",
        }
        client = {"sasl.mechanism": "OAUTHBEARER"} | {f"sasl.oauthbearer.{k}": v for k, v in oauth.items()}
        try:
            assert_passes(changed(load_settings(secured[0]), client).kafka, "dead-letters", b'"oauth"')
        finally:
            server.shutdown()
    assert server.asked == {(f"me:{PASSWORD}", "client_credentials", "kafka")}


TOKENS = """
import base64, json, pathlib, time

def token(config):
    now = int(time.time())
    with pathlib.Path(__file__).with_name("asked").open("a") as asked:
        asked.write("x")
    parts = [{"alg": "none"}, {"sub": "adloom", "iat": now - 60, "exp": now + 3600}]
    text = "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts)
    return text, time.time() + 2

def broken(config):
    raise PermissionError("no role")

def bare(config):
    return "a secret"
"""


def with_tokens(secured, name):
    (secured[0] / "tokens.py").write_text(TOKENS)
    return load_settings(secured[0], {"kafka.token_callback": name})


def test_a_token_callback_logs_every_kind_of_client_in_and_is_asked_again_while_one_is_idle(secured):
    settings = changed(
        with_tokens(secured, "tokens.py:token"), {"sasl.username": None, "sasl.password": None}
    )
    assert_passes(settings.kafka, "dead-letters", b'"callback"')
    assert check_status(settings).ok
    gc.collect()
    _idle, asked = Writer(settings.kafka, "idle"), secured[0] / "asked"
    before = asked.stat().st_size
    eventually(lambda: asked.stat().st_size > before)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tokens.py:broken", "no role"),
        ("tokens.py:bare", "must return"),
        ("nowhere:token", "cannot be loaded"),
    ],
)
def test_a_token_callback_that_fails_is_named(secured, name, words):
    with pytest.raises(AdloomError, match=f"kafka.token_callback .*{words}") as error:
        check_connection(with_tokens(secured, name).kafka)
    assert "a secret" not in str(error.value)


def test_a_client_certificate_is_presented(secured):
    folder, ports = secured
    client = {
        "security.protocol": "SSL",
        "ssl.certificate.location": str(folder / "cert.pem"),
        "ssl.key.pem": (folder / "key.pem").read_text(),
    }
    kafka = changed(load_settings(folder), client, brokers=f"127.0.0.1:{ports['SSL']}").kafka
    assert_passes(kafka, "served-features", b"1")


@pytest.mark.parametrize(
    ("client", "sentence"),
    [
        ({"sasl.password": "wrong-horse"}, "refused the credentials"),
        ({"ssl.ca.location": None}, "TLS with Kafka"),
        ({"security.protocol": "PLAINTEXT"}, "security.protocol"),
    ],
)
def test_a_wrong_setting_is_an_error_and_not_a_wait(secured, client, sentence):
    kafka = changed(load_settings(secured[0]), client, connect_timeout="10m").kafka
    started = time.monotonic()
    with pytest.raises(AdloomError, match=sentence) as caught:
        check_connection(kafka)
    assert time.monotonic() - started < 300  # it did not wait out the timeout
    assert "horse" not in str(caught.value)


def test_status_names_each_missing_permission(secured):
    settings = load_settings(secured[0])
    assert check_status(settings).ok

    status = check_status(changed(settings, {"sasl.username": "reader"}))
    failures = [check.detail for check in status.checks if check.state == "failed"]
    assert "Grant WRITE on the topic adloom.results." in failures
    assert "Grant READ on the groups that start with 'adloom.'." in failures
    assert "Grant WRITE on the transactional ids that start with 'adloom.'." in failures
    assert not any("adloom.ads" in failure for failure in failures)


def test_the_pipeline_needs_only_the_documented_permissions(secured):
    settings = load_settings(secured[0])
    with Client(settings) as client:
        client.send_ads({"ad_id": "shoe"})
        client.send_events({"type": "click", "user_id": "ada", "ad_id": "shoe"})
        with Pipeline(settings):
            deadline = time.monotonic() + 120
            while not any((result := client.rank(user_id="ada"))["positions"]["events"]):
                assert time.monotonic() < deadline
            assert result["status"] == "ok"
            status = check_status(settings)
            assert list_layouts(TopicAdmin(settings.kafka)) == {1}
    states = {check.name: check.state for check in status.checks}
    assert {lag.members for lag in status.lag} == {1}
    assert states["intake"] == states["worker"] == states["permissions"] == "ok"


def test_sending_without_permission_fails(secured):
    with pytest.raises(AdloomError, match="permission"):
        Client(changed(load_settings(secured[0]), {"sasl.username": "reader"})).send_ads({"ad_id": "a"})
