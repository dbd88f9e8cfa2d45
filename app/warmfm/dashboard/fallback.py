"""Redirects and error pages for paths under `/dashboard` that match no other route."""

from fastapi import HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from warmfm.dashboard.auth import PublicRoute, create_page_router, get_request_target

router = create_page_router(PublicRoute)

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"]


@router.api_route("/dashboard", methods=_METHODS)
@router.api_route("/dashboard/{subpath:path}", methods=_METHODS)
async def handle_unmatched_path(request: Request) -> Response:
    path = request.scope["path"].rstrip("/")
    if path == "/dashboard":
        return RedirectResponse("/", 303)
    allowed_methods = {
        method
        for route in request.app.routes
        if isinstance(route, APIRoute)
        and route.endpoint is not handle_unmatched_path
        and route.path_regex.match(path)
        for method in route.methods or ()
    }
    if not allowed_methods:
        raise HTTPException(404, f"The dashboard has no page at {path}.")
    if request.method in allowed_methods:
        return RedirectResponse(get_request_target(request, path), 307)
    allow_header = ", ".join(sorted(allowed_methods))
    message = f"{path} accepts only {allow_header} requests. Nothing was changed."
    raise HTTPException(405, message, {"Allow": allow_header})
