"""Sets defaults for the role that tests connect as, in one database."""

from sqlalchemy import make_url

from tests.postgres import execute_sql

UNUSUAL_SETTINGS = {
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "sql_standard",
    "TimeZone": "Asia/Kolkata",
    "extra_float_digits": "-10",
    "standard_conforming_strings": "off",
    "array_nulls": "off",
    "bytea_output": "escape",
    "client_encoding": "LATIN1",
    "quote_all_identifiers": "on",
    "default_transaction_isolation": "serializable",
    "default_transaction_deferrable": "on",
}


def set_role_defaults(url, settings):
    prefix = f"ALTER ROLE CURRENT_USER IN DATABASE {make_url(url).database} SET"
    execute_sql(url, ";".join(f"{prefix} {name} = '{value}'" for name, value in settings.items()))
