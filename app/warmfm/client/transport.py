"""HTTP requests with retries, batching and pagination."""

import ipaddress
import random
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

import httpx
import orjson
import tenacity

from warmfm import limits
from warmfm.client.encoding import convert_to_json, format_id
from warmfm.errors import WarmfmError

_MAX_BATCH_BYTES = 2**20
_MAX_BACKOFF_SECONDS = 10.0
_EXPONENTIAL_BACKOFF = tenacity.wait_exponential(multiplier=0.1)
_UNSENT_REQUEST_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class ApiError(WarmfmError):
    """The service returned an error response."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


class HttpTransport:
    def __init__(
        self,
        url: str,
        key: str,
        *,
        timeout: float = 30,
        retries: int = 5,
        batch_size: int = 2000,
        **httpx_options: Any,
    ) -> None:
        """Further options, such as `verify` or `transport`, go to `httpx.Client`."""
        if is_loopback_host(httpx.URL(url).host):
            httpx_options = _disable_proxies(httpx_options)
        self._http = httpx.Client(base_url=url, timeout=timeout, **httpx_options)
        self._http.headers["Authorization"] = f"Bearer {key.strip()}"
        self._http.headers["Content-Type"] = "application/json"
        self._idempotent_retrier = _create_retrier(
            retries, (httpx.TransportError,), (429, 502, 503, 504)
        )
        self._non_idempotent_retrier = _create_retrier(retries, _UNSENT_REQUEST_ERRORS, (429,))
        self._batch_size = batch_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _send_request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        is_idempotent: bool = True,
        **query: Any,
    ) -> Any:
        """Unless `is_idempotent`, the request is retried only if it cannot have had an effect."""
        content = body if body is None or isinstance(body, bytes) else _encode_json(body)
        params = {
            name: _encode_parameter(name, value)
            for name, value in query.items()
            if value is not None
        }
        request = self._http.build_request(method, path, content=content, params=params)
        retrier = self._idempotent_retrier if is_idempotent else self._non_idempotent_retrier
        response = retrier(self._http.send, request)
        if not response.is_success:
            raise ApiError(response.status_code, _get_error_detail(response))
        return orjson.loads(response.content)

    def _write_batches(self, method: str, path: str, records: Iterable[object]) -> Any:
        """Send records in batches. Return the summed counts and the last `position`."""
        if isinstance(records, Mapping | str):
            raise TypeError(f"expected an iterable of records, not a {type(records).__name__}")
        totals: dict[str, int] = {}
        stored_count = 0
        encoded = (_encode_json(record, nan_as_null=method != "PATCH") for record in records)
        batches = _split_into_batches(encoded, self._batch_size)
        while True:
            try:
                if (batch := next(batches, None)) is None:
                    return totals
                response = self._send_request(method, path, b"[%b]" % b",".join(batch))
            except (ApiError, httpx.TransportError, TypeError, ValueError) as error:
                error.add_note(f"The {stored_count} records before this batch are stored.")
                raise
            stored_count += len(batch)
            totals = {name: totals.get(name, 0) + value for name, value in response.items()}
            totals["position"] = response["position"]

    def _iterate_pages(self, path: str, result_key: str, **query: Any) -> Iterator[Any]:
        cursor = None
        while True:
            page = self._send_request(
                "GET",
                path,
                n=min(self._batch_size, limits.MAX_RESULT_COUNT),
                cursor=cursor,
                **query,
            )
            yield from page[result_key]
            if (cursor := page["next"]) is None:
                return


def _create_retrier(
    retry_count: int, error_types: tuple[type[Exception], ...], statuses: tuple[int, ...]
) -> tenacity.Retrying:
    """After `retry_count` retries, the retrier returns the last response or raises its error."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(error_types)
        | tenacity.retry_if_result(lambda response: response.status_code in statuses),
        stop=tenacity.stop_after_attempt(retry_count + 1),
        wait=_compute_backoff_seconds,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )


def _compute_backoff_seconds(state: tenacity.RetryCallState) -> float:
    """Return the exponential backoff, or `Retry-After` if that is longer, with jitter."""
    seconds = _EXPONENTIAL_BACKOFF(state)
    if state.outcome and not state.outcome.failed:
        retry_after = state.outcome.result().headers.get("Retry-After", "")
        if retry_after.isdecimal():
            seconds = max(seconds, int(retry_after))
    return min(seconds, _MAX_BACKOFF_SECONDS) * random.uniform(1, 1.5)


def is_loopback_host(host: str) -> bool:
    """Whether a connection to `host` stays on this machine. It makes no DNS query."""
    host = host.removesuffix(".")
    if host.rpartition(".")[2] == "localhost":
        return True
    with suppress(OSError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # expands short forms such as 127.1
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _disable_proxies(httpx_options: dict[str, Any]) -> dict[str, Any]:
    """A proxy would receive the key, and would connect to its own loopback interface."""
    overrides: dict[str, Any] = {"proxy": None, "trust_env": False}
    if httpx_options.get("trust_env", True) and httpx_options.get("verify", True) is True:
        overrides["verify"] = httpx.create_ssl_context()  # still honours SSL_CERT_FILE
    return httpx_options | overrides


def _split_into_batches(records: Iterable[bytes], batch_size: int) -> Iterator[list[bytes]]:
    """Yield at least one batch, so that an empty write still returns the log position."""
    batch: list[bytes] = []
    byte_count = 0
    for record in records:
        if batch and (len(batch) == batch_size or byte_count + len(record) > _MAX_BATCH_BYTES):
            yield batch
            batch = []
            byte_count = 0
        batch.append(record)
        byte_count += len(record)
    yield batch


def _encode_json(value: object, *, nan_as_null: bool = False) -> bytes:
    return orjson.dumps(convert_to_json(value, nan_as_null=nan_as_null))


def _encode_parameter(name: str, value: object) -> Any:
    if name.endswith("_id"):
        return format_id(value, name)
    converted = convert_to_json(value)
    if name == "filter":
        return converted if isinstance(converted, str) else orjson.dumps(converted).decode()
    if name == "exclude":
        ids = converted if isinstance(converted, list) else [converted]
        return [format_id(id, "each id in exclude") for id in ids]
    return converted


def _get_error_detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["detail"])
    except ValueError, KeyError, TypeError:  # such as a proxy's HTML error page
        return response.reason_phrase
