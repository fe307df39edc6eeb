import pyarrow as pa

from adloom.schemas.attributes import Attributes
from adloom.schemas.tables import ad_schema, conform


def test_an_attribute_declared_later_is_read_from_the_kept_json():
    extra = ['{"size": 3}', None, '{"size": "large"}', '{"size": 3}']
    written = conform(pa.table({"ad_id": list("abcd"), "ad_extra": extra}), ad_schema(Attributes()))
    read = conform(written, ad_schema(Attributes(ad={"size": "int", "colour": "string"})))
    assert read["ad__size"].to_pylist() == [3, None, None, 3]
    assert read["ad__colour"].null_count == 4


def test_a_value_that_no_longer_fits_its_type_is_null():
    before = Attributes(ad={"size": "float", "vector": "float[2]"})
    written = conform(pa.table({"ad__size": [1.0, 1.5], "ad__vector": [[1, 2], None]}), ad_schema(before))
    read = conform(written, ad_schema(Attributes(ad={"size": "int", "vector": "float[3]"})))
    assert read["ad__size"].to_pylist() == [1, None]
    assert read["ad__vector"].null_count == 2
