"""An expression, as it was parsed, in Doris's SQL again. Parsed once more, that text means the same."""

from typing import ClassVar

from sqlglot import exp
from sqlglot.generator import Generator

from shoal.expressions.dialect import CALL_SYNTAX, DIALECT, written_call
from shoal.expressions.type_syntax import cast_target


def _write_call(writer: Generator, node: exp.Expr) -> str:
    found = written_call(node)
    assert found is not None
    return f"{found.name}({', '.join(map(writer.sql, found.arguments))})"


def _write_match(writer: Generator, node: exp.Match) -> str:
    analyzer = f" USING ANALYZER {writer.sql(node, 'analyzer')}" if node.args.get("analyzer") else ""
    return writer.binary(node, f"MATCH_{node.args.get('kind') or 'ANY'}") + analyzer


class _Writer(Generator):
    """sqlglot's own writer for Doris is not used, since it replaces calls with others that it takes to be equal."""

    TRANSFORMS: ClassVar = {
        **Generator.TRANSFORMS,
        **dict.fromkeys(CALL_SYNTAX, _write_call),
        **dict.fromkeys(
            (exp.Cast, exp.TryCast), lambda writer, node: f"CAST({writer.sql(node.this)} AS {cast_target(node.to)})"
        ),
        exp.AnonymousAggFunc: lambda writer, node: f"{node.name}({writer.expressions(node, flat=True)})",
        exp.Array: lambda writer, node: f"[{writer.expressions(node, flat=True)}]",
        exp.IntDiv: lambda writer, node: writer.binary(node, "DIV"),
        exp.Match: _write_match,
        exp.NullSafeEQ: lambda writer, node: writer.binary(node, "<=>"),
    }


def for_doris(tree: exp.Expr) -> str:
    return _Writer(dialect=DIALECT, comments=False).generate(tree)
