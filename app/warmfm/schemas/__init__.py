"""Validated types of records, requests, responses and settings. Imports no Numba.

The docstrings and field descriptions of request and response classes are published in the OpenAPI
document, under the schema names in `api/openapi.py`.
"""
