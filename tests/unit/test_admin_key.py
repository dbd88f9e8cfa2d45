import random

import pytest
from warmfm.config import Config
from warmfm.errors import InvalidInput
from warmfm.server import admin_key


@pytest.mark.parametrize(
    "key",
    [
        "adminkey",
        "x7Gq2LmP",
        "change-me-in-production",
        "my-super-secret-admin-key",
        "warmfm-admin-key-2027",
        "correcthorsebatterystaple",
        "0123456789abcdef" * 2,
        "qwertyuiopasdfghjklzxcvbnm123456",
        "a" * 200,
    ],
)
def test_guessable_key_is_rejected_without_being_echoed(key):
    with pytest.raises(InvalidInput, match=r"WARMFM_ADMIN_KEY.*openssl rand") as error:
        admin_key.load_admin_key(Config(admin_key=key))
    assert key not in str(error.value)


def test_guessable_key_in_key_file_is_rejected(tmp_path):
    (tmp_path / "admin.key").write_text("adminkey\n")
    with pytest.raises(InvalidInput, match=r"admin\.key: the admin key is too easy to guess"):
        admin_key.load_admin_key(Config(data_dir=tmp_path, admin_key=None))


@pytest.mark.parametrize(("byte_count", "key_count"), [(16, 50), (24, 5), (64, 2)])
def test_random_hex_keys_are_accepted(byte_count, key_count):
    rng = random.Random(0)
    for _ in range(key_count):
        key = rng.randbytes(byte_count).hex()
        assert admin_key.load_admin_key(Config(admin_key=key)) == key


def test_generated_key_is_accepted(tmp_path):
    key = admin_key.load_admin_key(Config(data_dir=tmp_path, admin_key=None))
    assert key == (tmp_path / "admin.key").read_text().strip()
