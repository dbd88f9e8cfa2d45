"""The installation's own admin key, which is never stored in the database."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from warmfm.config import Config
from warmfm.errors import InvalidInput

_MIN_GUESSES = 10**18  # about 60 bits; API requests can test keys without a rate limit
_MAX_ESTIMATED_LENGTH = 72  # zxcvbn rejects longer input
_CONTEXT_WORDS = ["warmfm", "admin", "key", "secret", "api", "token"]


def load_admin_key(config: Config) -> str:
    """Return the key from the environment, or else from a private file, created if missing."""
    if config.admin_key:
        return _validate_key(config.admin_key.get_secret_value(), "WARMFM_ADMIN_KEY")
    path = get_key_path(config)
    if not path.exists():
        _create_key_file(path)
    return _validate_key(path.read_text(errors="replace"), str(path))


def get_key_path(config: Config) -> Path:
    return config.data_dir / "admin.key"


def _create_key_file(path: Path) -> None:
    """Linking is atomic, so two concurrent first starts agree on one key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
        print(secrets.token_urlsafe(32), file=temporary_file, flush=True)
        os.fsync(temporary_file.fileno())
        path.hardlink_to(temporary_file.name)


def _validate_key(text: str, source: str) -> str:
    key = text.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InvalidInput(f"{source}: the key must be one line of printable ASCII characters")
    if _estimate_guesses(key) < _MIN_GUESSES:
        raise InvalidInput(
            f"{source}: the admin key is too easy to guess. Replace it with at least 32 random "
            "characters, such as the output of `openssl rand -hex 24`."
        )
    return key


def _estimate_guesses(key: str) -> float:
    from zxcvbn import zxcvbn  # child processes import this module, and do not need the word lists

    # zxcvbn would count each separator between words as a random character.
    text = re.sub(r"(?<=\w)[-_. ](?=\w)", "", key)[:_MAX_ESTIMATED_LENGTH]
    return float(zxcvbn(text, _CONTEXT_WORDS)["guesses"])
