import json

import pytest

from adloom.offline.importing.files import read_encoded
from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.intake import IntakeSettings

T = 1767268800000


def decode(kind, fields, **settings):
    message = json.dumps({kind[:-1] + "_id": "x"} | fields).encode()
    return Decoder(Attributes(), IntakeSettings.model_validate(settings)).decode(kind, [message], T)


@pytest.mark.parametrize(
    ("kind", "name", "meant"),
    [
        *(
            ("ads", name, "'bid_micros'")
            for name in ["bid", "bidMicros", "bid_micro", "max_cpc", "bid_mircos"]
        ),
        *(("ads", name, "'bid_type'") for name in ["bidType", "bid_typ", "pricing_model"]),
        *(("campaigns", name, "'daily_budget_micros'") for name in ["daily_budget", "daily_budgt_micros"]),
        *(("campaigns", name, "'lifetime_budget_micros'") for name in ["totalBudget", "lifetime_budget"]),
        *(("ads", name, "'bid_micros'") for name in ["bid_chf", "keywordBid", "Max. CPC (CAD)"]),
        *(("campaigns", name, "'daily_budget_micros'") for name in ["max_daily_spend", "avgDailyBudget"]),
        ("ads", "campaignId", "'campaign_id'"),
        ("campaigns", "time_zone", "'timezone'"),
        ("campaigns", "daily_budget_dollars", "'daily_budget_micros'"),
        ("campaigns", "budget_limit", "'daily_budget_micros' or"),
        ("campaigns", "budget", "'daily_budget_micros' or 'lifetime_budget_micros'"),
    ],
)
def test_a_field_that_is_nearly_about_money_is_refused_with_the_name_meant(kind, name, meant):
    for settings in ({}, {"mapping": {kind: {"fields": {"status": "state"}}}}):
        decoded = decode(kind, {name: 2}, **settings)
        (refusal,) = decoded.refusals
        assert not len(decoded.table)
        assert f"{name!r} is not a field; did you mean {meant}" in refusal.reason


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("ads", {"price": 9.5, "bidder": "b", "id": 3, "type": "banner"}),
        ("ads", {"bid": 0.05, "bid_micros": 50_000}),
        ("ads", {"bid": None}),
        ("ads", {"bid_strategy": "manual", "avg_cpc": 0.3, "bid_currency": "CHF"}),
        ("ads", {"bid": 0.05, "status": "paused"}),
        ("campaigns", {"budget_id": 7, "budget_spent": 3}),
        ("campaigns", {"budget": 2, "daily_budget_micros": 2_000_000}),
    ],
)
def test_other_unknown_fields_are_still_ignored(kind, fields):
    assert len(decode(kind, fields).table) == 1


def test_an_event_does_not_replace_its_ad():
    assert "looks like an event" in decode("ads", {"type": "click", "user_id": "u"}).refusals[0].reason


def test_a_mapping_may_read_the_near_name():
    mapping = {"ads": {"columns": {"bid_micros": {"column": "bid", "scale": 1e6}}}}
    assert decode("ads", {"bid": 0.05}, mapping=mapping).table["bid_micros"].to_pylist() == [50_000]
    for fields in ({"bid": None}, {"Price": 0.05}):
        assert "no value for it" in decode("ads", fields, mapping=mapping).refusals[0].reason


@pytest.mark.parametrize("times", [{"ends_at": "0001-01-01T00:00:00Z"}, {"starts_at": T, "ends_at": T}])
def test_an_ad_that_can_never_run_is_refused_unless_it_is_stopped(times):
    assert "can never run" in decode("ads", times).refusals[0].reason
    assert not decode("ads", times | {"status": "deleted"}).refusals


def produced(tmp_path, text, mapping=None):
    (file := tmp_path / "ads.csv").write_text(text)
    return [json.loads(each) for batch in read_encoded(file, "ads", Attributes(), mapping) for each in batch]


def test_a_file_never_gives_the_default_bid_by_mistake(tmp_path):
    with pytest.raises(AdloomError, match=r"'Max. CPC' is not a field; did you mean 'bid_micros'.*Ad status"):
        produced(tmp_path, "ad_id,Ad status,Max. CPC\na,Paused,0.20\n")
    with pytest.raises(AdloomError, match="line 3: bid_micros: the cell is empty"):
        produced(tmp_path, "ad_id,bid\na,0.20\nb,\n")
    assert produced(tmp_path, "ad_id,bid,status\nb,,paused\n") == [{"ad_id": "b", "status": "paused"}]
    (mapping := tmp_path / "mapping.toml").write_text("defaults.bid_micros = 5")
    assert produced(tmp_path, "ad_id,bid_micros\nb,\n", mapping) == [{"ad_id": "b", "bid_micros": 5}]


def test_two_columns_of_one_name_give_no_default_bid(tmp_path):
    with pytest.raises(AdloomError, match="Max CPC"):
        produced(tmp_path, "ad_id,Max CPC,Max CPC\na,0.20,0.30\n")


@pytest.mark.parametrize("cell", ["#N/A", "n/a", "-", "-inf"])
def test_a_broken_budget_is_not_an_unlimited_one(tmp_path, cell):
    (file := tmp_path / "campaigns.csv").write_text(f"campaign_id,daily_budget_micros\nopen,\nc,{cell}\n")
    with pytest.raises(AdloomError, match=r"line 3: .* is not a bid or a budget"):
        list(read_encoded(file, "campaigns", Attributes(), None))


@pytest.mark.parametrize("mark", ["True", "t", "1"])
def test_a_deletion_is_read_however_true_is_spelt(tmp_path, mark):
    assert decode("ads", {"__deleted": mark}).table["status"].to_pylist() == ["deleted"]
    assert produced(tmp_path, f"ad_id,__deleted\na,{mark}\n") == [{"ad_id": "a", "status": "deleted"}]


def test_unused_columns_are_named(tmp_path, caplog):
    assert produced(tmp_path, "ad_id,Ad status\na,Paused\n") == [{"ad_id": "a"}]
    assert "not sent: 'Ad status'" in caplog.text
