"""HTML that escapes whatever is put into it, as a template engine would."""

from html import escape


class Html(str):
    """Text that is markup already."""


def html(template: str, **values: object) -> Html:
    """Fill the template's {fields}. Lists are joined, and everything but `Html` is escaped."""
    return Html(template.format_map({name: _escaped(value) for name, value in values.items()}))


def _escaped(value: object) -> str:
    if isinstance(value, list):
        return "".join(map(_escaped, value))
    return value if isinstance(value, Html) else escape(str(value))
