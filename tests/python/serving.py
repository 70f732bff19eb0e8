"""Starts `nybble serve` on a free port of the loopback interface."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def followers_of(pid):
    """A leader's ranks by their number, from 1, or a front's replicas, from 0."""
    children = [
        int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
    ]
    return {int(Path(f"/proc/{child}/cmdline").read_text().split("\0")[2]): child for child in children}


def events_of(text):
    """The JSON of each event of a stream that must end in [DONE]."""
    *events, last, nothing = text.split("\n\n")
    assert (last, nothing) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and "\n" not in event for event in events)
    return [json.loads(event[6:]) for event in events]


class Server:
    def __init__(self, nybble, *arguments, env=None, status=0, tls=None):
        """`tls` is the client's SSLContext."""
        self.tls = tls
        self.status = status
        self.command = [nybble.path, "serve", *map(str, arguments), "--port", "0"]
        self.env = os.environ | (env or {})

    def __enter__(self):
        self.log_file = tempfile.NamedTemporaryFile("r")
        self.process = subprocess.Popen(self.command, stderr=self.log_file, env=self.env)

        def listening():
            assert self.process.poll() is None, self.log()
            return re.search(r"listening on (https?://127\.0\.0\.1:(\d+))\n", self.log())

        found = wait_for(listening)
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="EMPTY", max_retries=0)
        return self

    def __exit__(self, failure, *_):
        self.client.close()
        self.process.send_signal(signal.SIGKILL if failure else signal.SIGTERM)
        status = self.process.wait(60)
        log = self.log()
        self.log_file.close()
        assert failure or status == self.status, log

    def log(self):
        with open(self.log_file.name) as file:  # noqa: PTH123
            return file.read()

    def request(self, path, body=None, headers=None, method=None):
        """The response, whose `text` has been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.sock = self.connect(seconds=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def json(self, path, body=None):
        response = self.request(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def events(self, path, body):
        response = self.request(path, body | {"stream": True})
        assert response.getheader("Content-Type").startswith("text/event-stream"), response.text
        return events_of(response.text)

    def error(self, path, body=None, status=400, **options):
        """The message of an error in OpenAI's shape."""
        response = self.request(path, body, **options)
        assert response.status == status, response.text
        error = json.loads(response.text)["error"]
        assert set(error) == {"message", "type", "param", "code"} and error["code"] == status
        return error["message"]

    def connect(self, tls=None, session=None, seconds=60):
        plain = socket.create_connection(("127.0.0.1", self.port), timeout=seconds)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls = tls or self.tls
        return tls.wrap_socket(plain, server_hostname="127.0.0.1", session=session) if tls else plain

    def begin(self, path, body):
        """A socket on which a request has been sent."""
        data = json.dumps(body).encode()
        connection = self.connect()
        connection.sendall(b"POST %b HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(data), data))
        return connection

    def queued_events(self, path, body, until, key):
        """A stream that waits behind an endless one, under --max-num-seqs 1, until it has had two events `until`."""
        endless = {"prompt": "a", "ignore_eos": True, "max_tokens": 100_000, "stream": True}
        connections, responses = [http.client.HTTPConnection("127.0.0.1", self.port, timeout=120) for _ in "12"], []
        for connection, request in zip(connections, [("/v1/completions", endless), (path, body)], strict=True):
            connection.request("POST", request[0], json.dumps(request[1] | {"stream": True}), {"x-api-key": key})
            responses.append(connection.getresponse())
            responses[-1].readline()
        events = []
        for line in responses[1]:
            events += [json.loads(line[6:])] if line.startswith(b"data: ") else []
            if sum(event["type"] == until for event in events) == 2:
                responses[0].close()
                connections[0].close()
        connections[1].close()
        return events

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        (value,) = (s.value for s in samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())
        return value

    def is_idle(self):
        return not any(
            self.metric(name) for name in ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        )


def read_all(connection):
    with connection, connection.makefile("rb") as file:
        return file.read().decode()
