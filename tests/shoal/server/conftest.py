"""One real server process serves most tests, and each test has a database of its own on it."""

import base64
import http.client
import time
import uuid
from contextlib import closing

import pymysql
import pytest
import requests

from shoal.drills.servers import Server


class Client:
    def __init__(self, server, database, user="root", password=None):
        self.server, self.database, self.url = server, database, server.endpoint.url
        self.login = user, password or server.endpoint.password
        self.address = {"host": "127.0.0.1", "port": server.mysql_port, "user": user, "password": self.login[1]}
        self.http = requests.Session()
        self.http.auth, self.http.trust_env = self.login, False

    def mysql(self, **options):
        return pymysql.connect(**self.address | {"database": self.database, "autocommit": True} | options)

    def sql(self, *statements):
        with closing(self.mysql()) as connection, connection.cursor() as cursor:
            for each in statements:
                cursor.execute(each)
            return list(cursor.fetchall())

    def put(self, path, body=b"", **headers):
        headers = {name: str(value).encode() for name, value in headers.items()}
        body = body.encode() if isinstance(body, str) else body
        return self.http.put(f"{self.url}/api/{self.database}/{path}", body, headers=headers, timeout=120)

    def load(self, table, body, **headers):
        return self.put(f"{table}/_stream_load", body, **headers).json()

    def begin_load(self, table, size_bytes, first_part=b"", **headers):
        """Sends less of a body than it declares, which a client library refuses to do, and returns the connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.server.http_port, timeout=60)
        login = base64.b64encode(":".join(self.login).encode()).decode()
        headers |= {"Content-Length": str(size_bytes), "Authorization": f"Basic {login}"}
        connection.request("PUT", f"/api/{self.database}/{table}/_stream_load", first_part, headers)
        return connection

    def second_phase(self, operation, **headers):
        return self.put("_stream_load_2pc", txn_operation=operation, **headers).json()

    def get(self, path):
        return self.http.get(self.url + path, timeout=120)

    def as_new_user(self, *privileges):
        name = f"u{uuid.uuid4().hex[:8]}"
        grants = [f"GRANT {each} ON {self.database}.* TO {name}" for each in privileges]
        self.sql(f"CREATE USER {name} IDENTIFIED BY 'open sesame'", *grants)
        return Client(self.server, self.database, name, "open sesame")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served") / "home", "--max-body", "60MB") as running:
        yield running


@pytest.fixture
def client_of():
    def make(server):
        server.connect().sql(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex[:8]}')}")
        return Client(server, name)

    return make


@pytest.fixture
def client(server, client_of):
    return client_of(server)


@pytest.fixture
def eventually():
    def wait(look):
        deadline = time.monotonic() + 60
        while not (found := look()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return found

    return wait
