"""Asks a running Doris or StarRocks frontend for its statistics and its metrics. The password goes nowhere else."""

from http import HTTPStatus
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
        if error.args[:1] == (_ACCESS_DENIED,):
            remedy = f"Check --user, and give its password in {PASSWORD_VARIABLE} or with --ask-password."
        else:
            remedy = "Check --host and --mysql-port, and that the user may run SHOW PROC."
        raise InputError(f"Cannot read the statistics of {host}:{port}: {error.args[-1]}. {remedy}") from None


def fetch_metrics(url: str, user: str, password: str) -> str:
    """Credentials are sent only if asked for, and neither a redirect nor a proxy can take them elsewhere."""
    import httpx

    from shoal.http_client import new_client, read_body

    address = urlsplit(url)
    if address.username is not None or not address.hostname:
        raise InputError(f"The address of the metrics needs a host and no password; put that in {PASSWORD_VARIABLE}.")
    try:
        target = httpx.URL(
            scheme=address.scheme, host=address.hostname, port=address.port, path=address.path or "/metrics"
        )
        with new_client(uses_tls=address.scheme == "https", timeout=_TIMEOUT_SECONDS) as client:
            for login in (None, (user, password)):
                with client.stream("GET", target, auth=login) as response:
                    content = read_body(response, MAX_ANSWER_BYTES)
                if response.status_code != HTTPStatus.UNAUTHORIZED:
                    break
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(
            f"Cannot read {url}: {error}. Check --http-port, or leave the heap out with --no-heap."
        ) from None
    remedy = "Check --http-port and --user, or leave the heap out with --no-heap."
    if response.status_code != HTTPStatus.OK:
        raise InputError(f"{url} answered {response.status_code} {response.reason_phrase}. {remedy}")
    if len(content) > MAX_ANSWER_BYTES:
        raise InputError(f"{url} answered with over {MAX_ANSWER_BYTES >> 20} MB. {remedy}")
    return content.decode(errors="replace")
