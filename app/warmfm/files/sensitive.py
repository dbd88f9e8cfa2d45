"""Recognizes the columns and JSON keys that hold secrets or identify a person."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
# Both patterns match whole words of a name, so `compass` and `smartphone` do not match.
_SECRET = re.compile(
    r"\w*(password|passwd|passphrase|passwort|kennwort|wachtwoord|contraseña)(hash|salt|s)?"
    r"|mot ?de ?passe|pwd|pw|passcode|passhash|credentials?|authorization|jwt|t?otp|mfa"
    r"|(pw|pwd|login|auth) ?hash|senha|hasło|lösenord|пароль|密码|パスワード"
    r"|(user|login|account|admin|hashed|encrypted) ?pass|pass (hash|word|phrase|code)"
    r"|(api|access|auth|refresh|session|reset|bearer|csrf|remember|id) ?tokens?|token$|token hash"
    r"|(api|access|secret|private|activation|auth|license|licence|reset|session) ?key"
    r"|(client|api|app) ?secret|secret$|(security|secret) (answer|question|code)"
    r"|(recovery|backup|verification|reset) codes?"
    r"|ssn|social ?security\w*|(national|tax|taxpayer) ?(id|insurance|number)"
    r"|passport ?(no|number|id)|drivers? (s )?licen[cs]e"
    r"|iban|cvv|cvc|credit ?card|(card|cc|routing) ?(number|num|no)|bank ?account"
)
# Secrets of a person, but ordinary properties of a product: a salt content, a pin count.
_USER_SECRET = re.compile(r"(pass|salt|pin|hash|cookie|passport|sin|nino|cpf|pesel|dni)( code)?")
_PERSONAL = re.compile(
    r"e ?mail\w*|^mail|(tele|cell|mobile|home|work)?phone(number|no)?|tel|fax|msisdn|whatsapp"
    r"|(^|customer |user |contact |billing |shipping )(mobile|cell)( (number|no))?$"
    r"|(first|last|full|middle|given|family|maiden|sur|fore|nick|nice|user|display|screen|f|l"
    r"|customer|contact|billing|shipping|reviewer|buyer|member|client) ?name|^name$|(^|user )login$"
    r"|(street|home|ip|mac)?address(line)?|addr|street|house ?(number|no)|ip|ipv"
    r"|dob|birth ?(date|day)|date ?of ?birth|latitude|longitude|lat|lng|lon"
    r"|(device|advertising) ?id|idfa|gaid|(session|stripe|stripe ?customer) ?id"
    r"|(twitter|instagram|facebook|linkedin|skype|telegram) ?(handle|id|profile)"
    r"|(vor|nach)name|strasse|anschrift|adresse|geburtsdatum|pr[eé]nom|^nom$|courriel|t[eé]l[eé]phone"
    r"|tel[eé]fon[oe]?|telefonnummer|apellidos?|correo|direcci[oó]n|cognome|indirizzo"
)
# `email_verified` and `address_country` describe a group of people, and identify none.
_AGGREGATE = re.compile(
    r"accepts?|has|is|verified|confirmed|subscribed|opt|optin|consent|marketing|count|type"
    r"|domain|provider|brand|model|os|frequency|opens|clicks|city|state|province|region|country"
)
_CONTACT = re.compile(r"(\w+ )*(e ?mail( address)?|(tele)?phone( number)?)")
_CONTACT_OWNERS = ("customer", "buyer", "reviewer", "billing", "shipping", "user", "client")

# These patterns match whole values, in Python and in DuckDB.
EMAIL_VALUE = r"[^@\s]+@[^@\s]+\.[^@\s]+"
# An email address, an international phone number or an IPv4 address.
PERSONAL_VALUE = rf"{EMAIL_VALUE}|\+\d[\d ()/-]{{7,18}}|\d{{1,3}}(\.\d{{1,3}}){{3}}"
# A password hash in crypt or Django format, or a JSON Web Token.
SECRET_VALUE = (
    r"(\$(wp\$)?(2[abxy]?|[156y]|P|H|S|argon2\w*|scrypt|pbkdf2[\w-]*)|pbkdf2_\w+|argon2)\$\S{20,}"
    r"|eyJ[\w-]+\.[\w-]+\.[\w-]+"
)
_SECRET_VALUE = re.compile(SECRET_VALUE)
_PERSONAL_VALUE = re.compile(PERSONAL_VALUE)
_MAX_PERSONAL_VALUE_LENGTH = 254  # of an email address; it bounds the pattern's backtracking


@lru_cache(maxsize=4096)
def is_secret(name: str, subject: str = "users") -> bool:
    """Whether `name` is a credential or a government or payment number, which is never stored."""
    words = _split_words(name)
    if subject != "items" and _USER_SECRET.fullmatch(words):
        return True
    return _contains_words(_SECRET, words)


@lru_cache(maxsize=4096)
def is_personal(name: str, subject: str = "users") -> bool:
    """Whether `name` identifies a person. An item's own address or display name does not."""
    words = _split_words(name)
    if _contains_words(_AGGREGATE, words):
        return False
    if subject == "items" and not words.startswith(_CONTACT_OWNERS):
        return _CONTACT.fullmatch(words) is not None
    return _contains_words(_PERSONAL, words)


def is_secret_value(value: Any) -> bool:
    return isinstance(value, str) and _SECRET_VALUE.fullmatch(value) is not None


def is_personal_value(value: Any) -> bool:
    return (
        isinstance(value, str)
        and len(value) <= _MAX_PERSONAL_VALUE_LENGTH
        and _PERSONAL_VALUE.fullmatch(value) is not None
    )


def remove_secrets(value: Any, subject: str, on_removed: Callable[[str], None]) -> Any:
    """Return a copy of the JSON `value` without secret keys at any depth."""
    if isinstance(value, list):
        return [remove_secrets(element, subject, on_removed) for element in value]
    if not isinstance(value, dict):
        return value
    return dict(_filter_entries(value, subject, on_removed))


def _filter_entries(
    entries: dict[str, Any], subject: str, on_removed: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    for key, value in entries.items():
        if is_secret(key, subject) or is_secret_value(value):
            on_removed(key)
        else:
            yield key, remove_secrets(value, subject, on_removed)


def _split_words(name: str) -> str:
    """`apiToken`, `API_TOKEN` and `features.api_token2` all give `api token`."""
    name = unicodedata.normalize("NFKC", name).removeprefix("features.").removeprefix("attributes.")
    if not name.isascii():
        return " ".join(re.findall(r"[^\W\d_]+", name.casefold()))
    return " ".join(_WORD.findall(name)).casefold()


def _contains_words(pattern: re.Pattern[str], words: str) -> bool:
    return re.search(rf"\b(?:{pattern.pattern})\b", words) is not None
