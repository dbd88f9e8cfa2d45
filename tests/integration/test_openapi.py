"""The OpenAPI document, its Swagger UI page, and requests generated from it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import jsonschema_rs
import pytest

from tests.integration.dashboard.conftest import browser  # noqa: F401


@pytest.fixture(scope="module")
def openapi_document(service):
    with service.create_http_client(None) as anonymous_client:
        return anonymous_client.get("/openapi.json").json()


def list_operations(document):
    return [operation for path in document["paths"].values() for operation in path.values()]


def test_every_reference_resolves(openapi_document):
    references = set(
        re.findall(r'"\$ref": "#/components/(\w+)/([^"]+)"', json.dumps(openapi_document))
    )
    assert ("schemas", "Interaction") in references
    for kind, name in references:
        assert name in openapi_document["components"][kind]


def test_every_body_example_validates_against_its_schema(openapi_document):
    bodies = [
        operation["requestBody"]
        for operation in list_operations(openapi_document)
        if "requestBody" in operation
    ]
    assert len(bodies) >= 10
    for body in bodies:
        content = body["content"]["application/json"]
        schema = content["schema"] | {"components": openapi_document["components"]}
        jsonschema_rs.validate(schema, content["example"])


def test_operations_have_unique_ids_and_reference_shared_error_responses(openapi_document):
    names = [operation["operationId"] for operation in list_operations(openapi_document)]
    assert len(set(names)) == len(names)
    error_response = openapi_document["paths"]["/v1/items"]["post"]["responses"]["422"]
    assert error_response == {"$ref": "#/components/responses/invalid_input"}


def test_docs_page_needs_no_key_or_external_assets(service):
    with service.create_http_client(None) as anonymous_client:
        links = re.findall(r'(?:src|href)="([^"]+)"', anonymous_client.get("/docs").text)
        assert links
        assert all(link.startswith("/") and anonymous_client.get(link).is_success for link in links)


def test_no_url_parameter_is_documented_as_a_file_or_as_null(openapi_document):
    parameters = [
        parameter
        for operation in list_operations(openapi_document)
        for parameter in operation.get("parameters", ())
    ]
    assert sum(parameter["name"] == "filter" for parameter in parameters) == 3
    assert not re.search('contentMediaType|"null"', json.dumps(parameters))


def test_docs_page_sends_a_filter_typed_into_a_text_box(service, browser):  # noqa: F811
    with browser.new_context(base_url=service.url) as context:
        page = context.new_page()
        page.goto("/docs")
        operation = page.locator("#operations-Reading-similar_items")
        operation.locator(".opblock-summary-control").click()
        operation.locator(".try-out__btn").click()
        text_box = operation.locator("tr[data-param-name=filter] input")
        assert text_box.get_attribute("type") == "text"
        assert operation.locator("input[type=file]").count() == 0
        text_box.fill('{"price": {"$lt": 50}}')
        operation.locator("tr[data-param-name=item_id] input").fill("sku-1")
        with page.expect_request("**/v1/**") as request_info:
            operation.locator(".execute").click()
        expected = {"item_id": "sku-1", "filter": '{"price": {"$lt": 50}}', "n": "10"}
        assert dict(httpx.URL(request_info.value.url).params) == expected | {"details": "false"}


@pytest.mark.slow
def test_generated_requests_cause_no_server_error(make_service):
    service = make_service().start()
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json"),
        *("--header", f"Authorization: Bearer {service.key}", "--seed=1", "--max-examples=40"),
        "--checks=not_a_server_error,status_code_conformance,response_schema_conformance",
        *("--phases=examples,coverage,fuzzing", "--generation-database=none"),
        *("--suppress-health-check=all", "--request-timeout=60"),
    ]
    result = subprocess.run(
        command, cwd=service.directory, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
    assert service.get_log_events("request failed") == service.get_log_events("child died") == []
