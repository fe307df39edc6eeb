"""Recognising fields by the names that columns usually have."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import UsageError
from adloom.schemas.fields import ATTRIBUTE, FIELDS, MessageKind, declared_types
from adloom.schemas.messages import EVENT_SUBJECTS
from adloom.schemas.settings.mapping import FieldSource, Label, Mapping

# Best first. A bare `id` is never an event's: row numbers start again in each file.
_USUAL = {
    "type": "event_type event event_name action",
    "user_id": "user uid customer_id visitor_id member_id",
    "ad_id": "ad creative_id item_id item product_id listing_id video_id sku",
    "campaign_id": "campaign",
    "advertiser_id": "advertiser seller_id merchant_id",
    "position": "rank slot",
    "value": "revenue amount conversion_value",
}
_EVENT_TIMES = "timestamp_ms time_ms event_time event_timestamp occurred_at ts datetime time created_at date"
_CATALOG_TIMES = "timestamp_ms updated_at"
_YIELDING = ("product_id", "landing_url", "keywords", "negative_keywords")
# Money in whole units, under the field's name without its unit.
_MICROS = "_micros"
_LABELS = {
    "click": "is_click clicked click is_clicked",
    "conversion": "is_conversion converted conversion is_converted purchased",
}
_BARE_LABEL = "label"  # the click in public logs, but it may mean anything beside a flag that says what it is
_REQUIRED: dict[MessageKind, list[tuple[str, ...]]] = {
    "ads": [("ad_id",)],
    "campaigns": [("campaign_id",)],
    "events": [("type",), EVENT_SUBJECTS],
}


def normalized(name: str) -> str:
    """A name without its case, spaces and punctuation, so that "User ID" is user_id."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def expected_names(kind: MessageKind, mapping: Mapping, attributes: Attributes) -> set[str]:
    """The normalized names that a header is likely to have."""
    names = [*mapping.named_columns(), *declared_types(kind, attributes), *" ".join(_LABELS.values()).split()]
    names += [_BARE_LABEL] * (kind == "events")
    for field in FIELDS[kind]:
        names += [field, *usual_names(kind, field)]
    return set(map(normalized, names))


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name, else the first that differs only in case and punctuation."""
    columns = list(columns)
    if name in columns:
        return name
    return next((column for column in columns if normalized(column) == normalized(name) != ""), None)


def recognise(
    kind: MessageKind,
    mapping: Mapping,
    columns: Sequence[str],
    attributes: Attributes,
    folders: Iterable[str],
) -> Mapping:
    """The mapping, completed from the columns' names.

    Usual names count only where it has no [columns], and never for `folders`: `date=` is seldom a row's time.
    """
    try:
        mapping.check(kind)
    except ValueError as error:
        raise UsageError(f"in the mapping, {error}") from None
    taken = {find_column(name, columns) for name in mapping.named_columns()} | set(folders)
    found = dict(mapping.attributes)
    for name in dict.fromkeys([*declared_types(kind, attributes), *found]):
        source = found.get(name, FieldSource())
        if not source.has_origin and (column := find_column(name, columns)):
            found[name] = source.model_copy(update={"column": (column,)})
            taken.add(column)
        elif name in found and not source.has_origin and "attributes" in columns:
            found[name] = source.model_copy(update={"column": (ATTRIBUTE + name,)})
    free = [column for column in columns if column not in taken]

    fields = dict(mapping.columns)
    is_explicit = any(source.has_origin for source in fields.values())
    if mapping.expand:
        free += mapping.expand.column
    for field in FIELDS[kind]:
        source, usual = fields.get(field, FieldSource()), [] if is_explicit else usual_names(kind, field)
        # A column that has another job keeps to it: `product_id` may be the ad's id, `keywords` an attribute.
        own = (
            [c for c in free if c not in fields.get("ad_id", source).paths] if field in _YIELDING else columns
        )
        if not source.has_origin and (column := find_column(field, own) or _first(usual, free)):
            in_units = (
                field.endswith(_MICROS) and normalized(column) != normalized(field) and source.scale == 1
            )
            scale = {"scale": 1e6 if in_units else float(source.scale)}
            fields[field] = source.model_copy(update={"column": (column,)} | scale)
    if "timestamp" not in mapping.columns:
        _join_date_and_time(fields, free)

    labels = dict(mapping.labels)
    if kind == "events" and "type" not in fields:
        labels = labels or _usual_labels(free, fields, move_value="value" not in mapping.columns)
        if labels:
            fields["type"] = FieldSource(value="impression")
    return mapping.model_copy(update={"columns": fields, "attributes": found, "labels": labels})


def missing_field(kind: MessageKind, mapping: Mapping) -> str | None:
    """A field that every message needs and the mapping does not give."""
    return next(
        (any_of[0] for any_of in _REQUIRED.get(kind, []) if not mapping.columns.keys() & any_of), None
    )


def usual_names(kind: MessageKind, field: str) -> list[str]:
    if field == "timestamp":
        return (_CATALOG_TIMES if kind in ("ads", "campaigns") else _EVENT_TIMES).split()
    if field.endswith(_MICROS):
        return [field.removesuffix(_MICROS)]
    return _USUAL.get(field, "").split() + (["id"] if kind != "events" and f"{kind[:-1]}_id" == field else [])


def _first(names: Iterable[str], columns: Sequence[str]) -> str | None:
    return next(filter(None, (find_column(name, columns) for name in names)), None)


def _join_date_and_time(fields: dict[str, FieldSource], columns: Sequence[str]) -> None:
    date, time = find_column("date", columns), find_column("time", columns)
    if date and time and fields.get("timestamp") == FieldSource(column=(time,)):
        fields["timestamp"] = FieldSource(column=(date, time))


def _usual_labels(
    columns: Sequence[str], fields: dict[str, FieldSource], move_value: bool
) -> dict[str, Label]:
    found = {type_: _first(names.split(), columns) for type_, names in _LABELS.items()}
    if not any(found.values()):
        found["click"] = find_column(_BARE_LABEL, columns)
    labels = {type_: Label(column=column) for type_, column in found.items() if column}
    # Beside a conversion flag, an amount is the conversion's and not the impression's.
    if "conversion" in labels and move_value and (value := fields.pop("value", None)) and value.column:
        labels["conversion"] = Label(column=found["conversion"], value=value.column[0])
    return labels
