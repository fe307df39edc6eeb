import json
from pathlib import Path

import jsonschema
import pytest

from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.json_schemas import json_schemas

T = 1767268800000


def test_the_published_files_are_current():
    folder = Path(__file__).parents[2] / "docs" / "schemas"
    published = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    assert published == json.loads(json.dumps(json_schemas())), (
        "run: python -m adloom.schemas.json_schemas docs/schemas"
    )
    for schema in published.values():
        jsonschema.Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize(
    ("topic", "message", "valid"),
    [
        ("events", {"type": "click", "user_id": 7, "unknown": 1}, True),
        ("events", {"type": "click", "user_id": None, "ad_id": "a", "timestamp": T}, True),
        ("events", {"type": "click", "user_id": None}, False),
        ("events", {"type": "click", "user_id": "u", "value": "abc"}, False),
        ("ads", {"ad_id": "a", "frequency_cap": {"impressions": 3, "window": "1d"}}, True),
        ("ads", {"ad_id": "a", "bid_micros": -1}, False),
        ("campaigns", {"campaign_id": ""}, False),
    ],
)
def test_a_schema_agrees_with_intake(attributes, topic, message, valid):
    assert jsonschema.Draft202012Validator(json_schemas()[topic]).is_valid(message) == valid
    assert len(Decoder(attributes).decode(topic, [message], T).table) == valid
