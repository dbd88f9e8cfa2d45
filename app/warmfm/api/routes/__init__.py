"""The HTTP endpoints, one module for each resource.

A route's `name` is published as its OpenAPI operation id and summary, and its handler's docstring
as its description. The handler's own name is not published.
"""
