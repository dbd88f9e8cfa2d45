import json
import re

import pytest
from sqlalchemy import update
from warmfm.errors import InvalidInput
from warmfm.ingest import interactions, records, settings
from warmfm.schemas.settings import Settings
from warmfm.storage import schema
from warmfm.storage.connection import begin_transaction


def patch_rating(engine, **rating):
    """Return the effective `liked_from` after the patch."""
    return settings.update_settings(engine, {"rating": rating})[0]["rating"]["liked_from"]


def store_release_0_1_0_settings(engine, **rating):
    document = Settings().model_dump(mode="json") | {"rating": rating}
    with begin_transaction(engine) as conn:
        conn.execute(update(schema.settings).values(document=document))


def apply_suggested_patch(engine, error):
    patch = json.JSONDecoder().raw_decode(str(error).partition("/settings with ")[2])[0]
    return settings.update_settings(engine, patch)[0]


def test_liked_from_follows_the_scale(engine):
    expected_by_scale = {(0, 10): 8, (1, 10): 8, (1, 5): 4, (0, 1): 0.8, (-10, 10): 6, (0, 5): 4}
    for (minimum, maximum), expected in expected_by_scale.items():
        assert patch_rating(engine, minimum=minimum, maximum=maximum) == expected


def test_explicit_liked_from_is_kept_until_it_is_reset(engine):
    assert patch_rating(engine, liked_from=4) == 4
    assert patch_rating(engine, maximum=10) == 4
    with pytest.raises(InvalidInput, match="liked_from 4 is outside the scale of 0 to 3"):
        patch_rating(engine, maximum=3)
    assert patch_rating(engine, liked_from=None) == 8


def test_other_changes_do_not_pin_liked_from(engine):
    document, _ = settings.update_settings(engine, {"retrain": {"growth": 0.5}})
    settings.update_settings(engine, document | {"retrain": {"growth": 0.3}})
    assert patch_rating(engine, maximum=10) == 8


@pytest.mark.parametrize(
    ("maximum", "liked_from", "expected", "expected_on_100"),
    [(5, 4, 4, 80), (10, 4, 8, 80), (10, 7, 7, 7)],
)
def test_release_0_1_0_default_liked_from_follows_the_scale(
    engine, maximum, liked_from, expected, expected_on_100
):
    store_release_0_1_0_settings(engine, minimum=0, maximum=maximum, liked_from=liked_from)
    assert settings.get_settings_document(engine)["rating"]["liked_from"] == expected
    assert patch_rating(engine, maximum=100) == expected_on_100


def test_release_0_1_0_default_hides_becomes_auto(engine):
    types = {"view": {"weight": 1, "hides": False}, "like": {"weight": 3, "hides": True}}
    with begin_transaction(engine) as conn:
        conn.execute(update(schema.settings).values(document={"types": types}))
    types = settings.get_settings_document(engine)["types"]
    assert (types["view"]["hides"], types["like"]["hides"]) == (False, "auto")
    settings.update_settings(engine, {"types": {"like": {"hides": True}}})
    assert settings.get_settings_document(engine)["types"]["like"]["hides"] is True


def test_default_settings_serialize_as_in_release_0_1_0():
    # A model's fingerprint hashes this text, so a difference would trigger a retrain on upgrade.
    expected = '{"rating":{"minimum":0.0,"maximum":5.0,"liked_from":4.0}}'
    assert Settings().model_dump_json(include={"rating"}) == expected


@pytest.mark.parametrize("name", ["impression", "refund", 'say "no"'])
def test_suggested_patch_for_an_unknown_type_has_zero_weight(engine, name):
    event = {"user_id": "u", "item_id": "i", "type": name}
    with pytest.raises(InvalidInput, match="never for impressions") as error_info:
        interactions.write_batch(engine, [event])
    assert re.findall(r'"weight": ([^}]+)', str(error_info.value)) == ["0"]
    assert apply_suggested_patch(engine, error_info.value)["types"][name]["weight"] == 0
    assert interactions.write_batch(engine, [event]).accepted_count == 1


def test_suggested_patch_for_a_numeric_field_is_valid_json(engine):
    records.replace_records(engine, "item", [{"id": "a", "features": {'size "eu"': 42}}])
    item = {"id": "b", "features": {'size "eu"': "XL"}}
    with pytest.raises(InvalidInput, match="range filters") as error_info:
        records.replace_records(engine, "item", [item])
    document = apply_suggested_patch(engine, error_info.value)
    assert document["fields"]["item"]["features"] == {'size "eu"': "category"}
