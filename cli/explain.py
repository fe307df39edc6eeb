"""`adloom explain`."""

from typing import Annotated, Any

import typer

from adloom.cli.common import Json, emit, print_table, project

app = typer.Typer()


@app.command()
def explain(
    request_id: Annotated[str, typer.Argument(help="A request that has been answered.")],
    ad_id: Annotated[str, typer.Argument(help="The ad to ask about.")],
    as_json: Json = False,
) -> None:
    """Say why an ad was or was not shown, from the state that the request saw."""
    from adloom.offline.analysis.explain import explain_request
    from adloom.schemas.times import format_time

    found = explain_request(project(), request_id, ad_id)
    if as_json:
        emit(found)
        return
    print(f"Request {request_id!r} at {format_time(found.timestamp)}, model {found.model_version}")
    print(f"Ad {ad_id!r}: {found.reason}")
    if found.stage == "shown":
        for title, values in (("expert", found.details["experts"]), ("feature", found.details["features"])):
            if values:
                print()
                columns = [title, "weight" if title == "expert" else "value"]
                print_table(columns, [(name, _short(value)) for name, value in values.items()])


def _short(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_short, value)) + "]"
    return f"{value:.6g}" if isinstance(value, float) else "null" if value is None else str(value)
