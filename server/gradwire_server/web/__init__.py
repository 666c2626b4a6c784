"""The dashboard and the API's page. All that they load is served from here or from an installed package."""

from importlib.util import find_spec
from pathlib import Path

from starlette.responses import FileResponse
from starlette.routing import Route

_OWN = Path(__file__).parent / "static"
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
_HEADERS = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache", "Referrer-Policy": "no-referrer"}


def _shipped_by(package: str, path: str) -> Path:
    """Without loading the package."""
    spec = find_spec(package)
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent / path


def routes() -> list[Route]:
    files = [
        *_OWN.iterdir(),
        _shipped_by("plotly", "package_data/plotly.min.js"),
        _shipped_by("fastapi_offline", "static/swagger-ui-bundle.js"),
        _shipped_by("fastapi_offline", "static/swagger-ui.css"),
    ]
    paths = {"/": _OWN / "index.html", "/docs": _OWN / "docs.html"} | {f"/static/{file.name}": file for file in files}
    return [Route(path, lambda _, file=file: FileResponse(file, headers=_HEADERS)) for path, file in paths.items()]
