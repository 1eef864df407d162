"""Keeps the keys in a statement out of errors and logs."""

import re

from sqlglot import TokenType
from sqlglot.tokenizer_core import Token

from shoal.lake.lakes import FILE_FUNCTIONS
from shoal.lake.storage import SECRET_NAME, without_password

MASK = "*"
MAY_HOLD_KEY = re.compile(
    r"(s3\.|aws_)(access_key|secret_key|session_token|token)\b|\b(sasl|ssl)\.[\w.]*(password|secret|key\.pem|jaas)"
    r"|\b(create|alter)\s+catalog\b|\b(s3|local|hdfs)\s*\((\s*['\"]|[^=]{0,500}=)",
    re.IGNORECASE,
)


def masked(sql: str, tokens: list[Token]) -> str:
    """The same text, but for the secrets that are given to a table function. An error may then quote it."""
    if not MAY_HOLD_KEY.search(sql):
        return sql
    characters, is_in_call = list(sql), False
    for name, sign, value in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if sign.token_type == TokenType.L_PAREN and name.text.lower() in FILE_FUNCTIONS:
            is_in_call = True
        is_in_call = is_in_call and name.token_type != TokenType.R_PAREN
        is_secret = SECRET_NAME.search(name.text) or without_password(value.text) != value.text or "X-Amz" in value.text
        if is_in_call and sign.token_type == TokenType.EQ and is_secret:
            characters[value.start : value.end + 1] = MASK * (value.end + 1 - value.start)
    return "".join(characters)
