"""Limits on the size of requests, and the error responses to invalid ones."""

import socket

import pytest
from warmfm import limits
from warmfm.api.middleware import MAX_CONCURRENT_BODY_BYTES
from warmfm.api.serialization import MAX_JSON_VALUES


def get_status_and_error_code(response):
    assert set(response.json()) == {"code", "detail"}
    return response.status_code, response.json()["code"]


def test_oversized_content_length_is_rejected_before_body(service):
    request_head = (
        f"POST /v1/items HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.key}\r\n"
        f"Content-Length: {limits.MAX_BODY_BYTES + 1}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", service.port), timeout=20) as connection:
        connection.sendall(request_head.encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_oversized_chunked_bodies_are_rejected_and_release_capacity(service):
    chunk_count = limits.MAX_BODY_BYTES // 2**20 + 1
    for _ in range(MAX_CONCURRENT_BODY_BYTES // limits.MAX_BODY_BYTES + 1):
        response = service.http.post(
            "/v1/items", content=(b" " * 2**20 for _ in range(chunk_count))
        )
        assert get_status_and_error_code(response) == (413, "too_large")
    assert service.http.post("/v1/items", content=iter([b" " * 2**20, b"[]"])).status_code == 200


def test_body_with_too_many_values_is_rejected_before_parsing(service):
    response = service.http.post("/v1/items", content=b"[" + b"[0]," * MAX_JSON_VALUES + b"broken")
    assert get_status_and_error_code(response) == (413, "too_large")


def test_many_unknown_fields_are_reported_as_count(service):
    response = service.http.post("/v1/items", json=[dict.fromkeys(["id", *range(60_000)], 1)])
    assert response.json()["detail"] == "60,000 fields are unknown or invalid"


def test_batch_size_limit_is_inclusive(service):
    batch = [{"user_id": "limits", "item_id": "i", "event_id": "e"}] * limits.MAX_BATCH_RECORDS
    assert service.request_json("POST", "/v1/interactions", batch)["duplicates"] == len(batch) - 1
    response = service.http.post("/v1/interactions", json=[*batch, batch[0]])
    assert get_status_and_error_code(response) == (422, "invalid_input")
    assert str(limits.MAX_BATCH_RECORDS) in response.json()["detail"].replace(",", "")


@pytest.mark.parametrize("path", ["/v1/items", "/v1/admin/retrain", "/v1/recommendations"])
@pytest.mark.parametrize(
    "body",
    [b"[" * 100_000, b'{"a":' * 100_000, b"\xff\xfe", b'[{"id": "\\ud800"}]', b"1" * 9000, b"NaN"],
    ids=["deep list", "deep object", "not UTF-8", "unpaired surrogate", "long number", "NaN"],
)
def test_malformed_json_is_invalid_input(service, path, body):
    response = service.http.post(path, content=body)
    assert get_status_and_error_code(response) == (422, "invalid_input")


def test_error_response_does_not_echo_long_input(service):
    response = service.http.post("/v1/items", json=[{"id": "a", "x" * 100_000: 1}])
    assert get_status_and_error_code(response) == (422, "invalid_input")
    assert len(response.content) < 2000


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", f"/v1/items?n={limits.MAX_RESULT_COUNT + 1}", (422, "invalid_input")),
        ("GET", "/v1/items?cursor=%00", (422, "invalid_input")),
        ("GET", "/v1/interactions?cursor=x", (422, "invalid_input")),
        ("GET", "/v1/users/%00", (422, "invalid_input")),
        ("GET", "/v1/users/" + "x" * 257, (422, "invalid_input")),
        ("DELETE", "/v1/users/", (404, "not_found")),
        ("PUT", "/v1/items", (405, "method_not_allowed")),
        ("GET", "/nowhere", (404, "not_found")),
    ],
)
def test_error_responses_share_one_schema(service, method, path, expected):
    assert get_status_and_error_code(service.http.request(method, path)) == expected
