"""Names and text as Doris's SQL spells them."""


def identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def literal(text: str, quote: str = '"') -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, quote * 2).replace("\n", "\\n") + quote
