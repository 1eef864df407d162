"""Asks a running Doris or StarRocks frontend for its statistics and its metrics. The password goes nowhere else."""

import base64
import http.client
from contextlib import closing
from urllib.parse import urlsplit

from shoal.editlog.errors import InputError

PASSWORD_VARIABLE = "SHOAL_FRONTEND_PASSWORD"
MAX_ANSWER_BYTES = 64 << 20
_TIMEOUT_SECONDS = 60
_ACCESS_DENIED = 1045


def fetch_statistic(host: str, port: int, user: str, password: str) -> list[dict[str, str]]:
    import pymysql

    try:
        connection = pymysql.connect(
            host=host,
            port=port,
            user=user,
            password=password.encode(),
            autocommit=None,
            connect_timeout=10,
            read_timeout=_TIMEOUT_SECONDS,
        )
        with connection, connection.cursor() as cursor:
            cursor.execute("SHOW PROC '/statistic'")
            names = [column[0] for column in cursor.description or ()]
            return [dict(zip(names, map(str, row), strict=True)) for row in cursor.fetchall()]
    except pymysql.MySQLError as error:
        is_denied = error.args[:1] == (_ACCESS_DENIED,)
        remedy = (
            f"Check --user, and give its password in {PASSWORD_VARIABLE} or with --ask-password."
            if is_denied
            else "Check --host and --mysql-port, and that the user may run SHOW PROC."
        )
        raise InputError(f"Cannot read the statistics of {host}:{port}: {error.args[-1]}. {remedy}") from None


def fetch_metrics(url: str, user: str, password: str) -> str:
    """Credentials are sent only if asked for, and neither a redirect nor a proxy can take them elsewhere."""
    address = urlsplit(url)
    if address.username is not None or not address.hostname:
        raise InputError(f"The address of the metrics needs a host and no password; put that in {PASSWORD_VARIABLE}.")
    connect = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    credentials = {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}
    try:
        for headers in ({}, credentials):
            with closing(connect(address.hostname, address.port, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request("GET", address.path or "/metrics", headers=headers)
                response = connection.getresponse()
                content = response.read(MAX_ANSWER_BYTES + 1)
            if response.status != http.client.UNAUTHORIZED:
                break
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot read {url}: {error}. Check --http-port, or leave the heap out with --no-heap."
        ) from None
    if response.status != http.client.OK or len(content) > MAX_ANSWER_BYTES:
        answer = f"{response.status} {response.reason}" if response.status != http.client.OK else "with over 64 MB"
        raise InputError(
            f"{url} answered {answer}. Check --http-port and --user, or leave the heap out with --no-heap."
        )
    return content.decode(errors="replace")
