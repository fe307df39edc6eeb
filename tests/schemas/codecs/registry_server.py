"""The two read calls of a schema registry's HTTP API, on loopback."""

import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro

GEO = {"type": "record", "name": "Geo", "fields": [{"name": "country", "type": "string"}]}
EVENT = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": "type", "type": "string"},
        {"name": "user_id", "type": ["null", "long"]},
        {"name": "timestamp", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "attributes", "type": "Geo"},
    ],
}
ANSWERS = {
    "/schemas/ids/1": {
        "schema": json.dumps(EVENT),
        "references": [{"name": "Geo", "subject": "geo", "version": 1}],
    },
    "/subjects/geo/versions/1": {"schema": json.dumps(GEO), "subject": "geo", "version": 1, "id": 2},
    "/schemas/ids/3": {"schema": '"string"'},
    "/schemas/ids/7": {"schema": "{}", "schemaType": "JSON"},
    "/schemas/ids/8": {"schema": "", "schemaType": "PROTOBUF"},
}


def avro_event(user_id, time_ms):
    named, out = {}, io.BytesIO()
    fastavro.parse_schema(GEO, named)
    event = {
        "type": "click",
        "user_id": user_id,
        "timestamp": time_ms * 1000,
        "attributes": {"country": "DE"},
    }
    fastavro.schemaless_writer(out, fastavro.parse_schema(EVENT, named), event)
    return b"\0\0\0\0\1" + out.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.calls.append((path, self.headers["Authorization"]))
        if odd := self.server.odd.get(path):
            return odd(self)
        if self.server.down:
            status, answer = 503, {"error_code": 50301, "message": "Unavailable"}
        elif path in ANSWERS:
            status, answer = 200, ANSWERS[path]
        else:
            status, answer = 404, {"error_code": 40403, "message": "Schema not found"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@contextmanager
def registry_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.down, server.url = [], False, f"http://127.0.0.1:{server.server_port}"
        server.odd = {}  # by path, a function that answers in the handler's place
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
