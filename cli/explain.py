"""`adloom explain`."""

from typing import Annotated, Any

import typer

from adloom.cli.common import Json, emit, print_table, progress, project
from adloom.schemas.errors import UsageError
from adloom.schemas.times import format_time

app = typer.Typer()


@app.command()
def explain(
    request_id: Annotated[str | None, typer.Argument(help="A request that has been answered.")] = None,
    ad_id: Annotated[str | None, typer.Argument(help="The ad to ask about.")] = None,
    ad: Annotated[str | None, typer.Option(help="An ad to ask about over recent requests instead.")] = None,
    since: Annotated[
        str | None, typer.Option(help='With --ad: a time, or a duration back from the newest result; "1d".')
    ] = None,
    sample: Annotated[int, typer.Option(help="With --ad: the most requests to answer again.")] = 1000,
    as_json: Json = False,
) -> None:
    """Say why an ad was or was not shown, from the state that the request saw."""
    if ad is not None and request_id is None:
        _explain_ad(ad, since or "1d", sample, as_json)
    elif request_id is not None and ad_id is not None and ad is None and since is None:
        _explain_request(request_id, ad_id, as_json)
    else:
        raise UsageError("give REQUEST_ID and AD_ID, or --ad AD_ID with an optional --since.")


def _explain_ad(ad_id: str, since: str, sample: int, as_json: bool) -> None:
    from adloom.offline.analysis.explain_ad import explain_ad

    with progress("Answering recent requests again"):
        found = explain_ad(project(), ad_id, since, sample)
    if as_json:
        emit(found)
        return
    period = f"from {format_time(found.since)} to {format_time(found.until)}"
    print(f"Ad {ad_id!r} in {found.sampled:,} of the {found.requests:,} requests {period}\n")
    rows = [
        (stage, f"{count:,}", f"{count / found.sampled:.1%}", found.examples[stage]["request_id"])
        for stage, count in found.stages.items()
    ]
    print_table(["stage", "requests", "share", "newest"], rows)
    if found.eligible:
        bid = (
            "No bid" if found.winning_bid_micros is None else f"A bid of {found.winning_bid_micros:,} micros"
        )
        print(f"\n{bid} would have won half of the {found.eligible:,} for which it was eligible.", end=" ")
        print(f"It bids {found.bid_micros:,}.")


def _explain_request(request_id: str, ad_id: str, as_json: bool) -> None:
    from adloom.offline.analysis.explain import explain_request

    found = explain_request(project(), request_id, ad_id)
    if as_json:
        emit(found)
        return
    arm = f", in the treatment of {' and '.join(found.treatments)}" if found.treatments else ""
    arm = ", in the control" if found.arm == "control" else arm
    print(f"Request {request_id!r} at {format_time(found.timestamp)}, model {found.model_version}{arm}")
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
