"""The address under which the browser sees the dashboard, and the CSRF check of forms."""

from fastapi import HTTPException, Request

_DEFAULT_PORT_SUFFIXES = {"http": ":80", "https": ":443"}


def get_public_origin(request: Request) -> str:
    """Return the scheme, host and port that the browser requested, also behind a proxy."""
    scheme = _get_forwarded_header(request, "x-forwarded-proto") or request.url.scheme
    return _format_origin(scheme, _get_public_host(request))


def check_same_origin(request: Request) -> None:
    """Raise a 403 unless a page of this origin submitted `request`.

    A cross-origin page cannot set any of the headers read here. Browsers send `Sec-Fetch-Site`
    only over HTTPS and to loopback addresses.
    """
    if fetch_site := request.headers.get("sec-fetch-site"):
        if fetch_site != "same-origin":
            raise _create_rejection(f"its Sec-Fetch-Site header is {fetch_site!r}.")
        return
    origin = request.headers.get("origin", "")
    scheme, separator, _ = origin.partition("://")
    if not separator:
        raise _create_rejection("its Origin header is missing or null.")
    host = _get_public_host(request)
    if origin != _format_origin(scheme, host):
        raise _create_rejection(
            f"its Origin header {origin!r} does not match its Host header {host!r}. "
            "If that origin is this dashboard, a reverse proxy is replacing the Host header. "
            "In nginx, add `proxy_set_header Host $http_host;` beside the other "
            "proxy_set_header lines."
        )


def _get_public_host(request: Request) -> str:
    return _get_forwarded_header(request, "x-forwarded-host") or request.headers.get("host", "")


def _get_forwarded_header(request: Request, name: str) -> str:
    """Each proxy appends a value, so the first is the browser's."""
    return request.headers.get(name, "").partition(",")[0].strip()


def _format_origin(scheme: str, host: str) -> str:
    return f"{scheme}://{host.lower().removesuffix(_DEFAULT_PORT_SUFFIXES.get(scheme, ''))}"


def _create_rejection(reason: str) -> HTTPException:
    return HTTPException(403, f"The form was rejected and nothing was changed, because {reason}")
