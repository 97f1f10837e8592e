"""A receiver on loopback, which decodes OTLP with the official package.

The arguments are a folder, and what to answer, in order: the last answer repeats. It prints its
port, refuses connections until it reads a line, and then writes N.json and N.body for each request.
"""

import gzip
import http.server
import itertools
import json
import os
import sys
import threading
import time
import urllib.parse
from typing import Any

from opentelemetry.proto.collector.profiles.v1development import profiles_service_pb2 as service

FOLDER, ANSWERS = sys.argv[1], sys.argv[2:]
NUMBERS = itertools.count()


def plain(value: Any) -> Any:
    kind = value.WhichOneof("value")
    return [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def check_dictionary(tables: Any) -> None:
    assert tables.string_table[0] == "" and len(set(tables.string_table)) == len(tables.string_table)
    assert (tables.link_table[0].trace_id, tables.link_table[0].span_id) == (bytes(16), bytes(8))
    for name in ["mapping", "location", "function", "attribute", "stack"]:
        items = [item.SerializeToString() for item in getattr(tables, f"{name}_table")]
        assert items[0] == b"" and len(set(items)) == len(items), name
    for location in tables.location_table:
        mapping = tables.mapping_table[location.mapping_index]
        assert mapping.memory_start <= location.address <= mapping.memory_limit


def decode(body: bytes) -> list[dict[str, Any]]:
    request = service.ExportProfilesServiceRequest.FromString(body)
    request.DiscardUnknownFields()
    assert request.ByteSize() == len(body), "a field is unknown"
    tables = request.dictionary
    check_dictionary(tables)
    text = tables.string_table

    def attributes(indices: list[int]) -> dict[str, Any]:
        found = [tables.attribute_table[index] for index in indices]
        return {text[attribute.key_strindex]: plain(attribute.value) for attribute in found}

    def sample(item: Any) -> dict[str, Any]:
        locations = [tables.location_table[at] for at in tables.stack_table[item.stack_index].location_indices]
        functions = [tables.function_table[line.function_index] for at in locations for line in at.lines]
        return {
            "stack": ";".join(text[function.name_strindex] for function in reversed(functions)),
            "values": list(item.values),
            **attributes(item.attribute_indices),
            **attributes(tables.mapping_table[locations[0].mapping_index].attribute_indices),
        }

    return [
        {
            "resource": {pair.key: plain(pair.value) for pair in resource.resource.attributes},
            "types": [f"{text[t.type_strindex]}/{text[t.unit_strindex]}" for t in [profile.sample_type, profile.period_type]],
            "period": profile.period,
            "time": [profile.time_unix_nano, profile.duration_nano],
            "id": profile.profile_id.hex(),
            "samples": [sample(item) for item in profile.samples],
        }
        for resource in request.resource_profiles
        for scope in resource.scope_profiles
        for profile in scope.profiles
    ]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        number, url = next(NUMBERS), urllib.parse.urlsplit(self.path)
        seen: dict[str, Any] = {
            "time": time.monotonic(),
            "path": url.path,
            "query": dict(urllib.parse.parse_qsl(url.query)),
            "headers": {name.lower(): value for name, value in self.headers.items()},
        }
        if url.path.endswith("/v1development/profiles"):
            seen["profiles"] = decode(gzip.decompress(body))
        for kind, contents in [("body", body), ("json", json.dumps(seen).encode())]:
            with open(f"{FOLDER}/{number}.new", "wb") as file:
                file.write(contents)
            os.rename(file.name, f"{FOLDER}/{number}.{kind}")
        self.answer(*ANSWERS[min(number, len(ANSWERS) - 1)].split("=", 1))

    do_GET = do_POST

    def answer(self, kind: str, detail: str = "") -> None:
        if kind == "hang":
            threading.Event().wait()
        if kind == "close":
            self.close_connection = True
            return
        if kind == "throttle":
            kind, detail = "429" if f"name={detail}" in self.path else "200", ""
        body = b""
        if kind == "partial":
            response = service.ExportProfilesServiceResponse()
            response.partial_success.rejected_profiles = 1
            response.partial_success.error_message = "one is too old"
            kind, body = "200", response.SerializeToString()
        elif kind == "401":
            body = f"bad token {self.headers['Authorization']}".encode()
        self.send_response(int(kind))
        if detail:
            self.send_header("Location" if kind.startswith("3") else "Retry-After", detail)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
server.server_bind()
with open(f"{FOLDER}/port", "w") as port:
    port.write(str(server.server_port))
print("ready", flush=True)
sys.stdin.readline()
server.server_activate()
server.serve_forever()
