from adloom.schemas.codecs.decoder import Decoder

T = 1767268800000


def test_a_whole_float_serves_as_a_count_and_no_other_does(attributes):
    events = [
        b'{"type": "click", "user_id": "u", "position": %b}' % n for n in (b"1.0", b"NaN", b"1.5", b"1e30")
    ]
    decoded = Decoder(attributes).decode("events", events, T)
    assert decoded.table["position"].to_pylist() == [1, None]
    assert [refusal.index for refusal in decoded.refusals] == [2, 3]
    ads = Decoder(attributes).decode("ads", [b'{"ad_id": "a", "bid_micros": 2e6}'], T)
    assert ads.table["bid_micros"].to_pylist() == [2_000_000]
