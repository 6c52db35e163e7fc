"""Template rendering. User text is escaped, and the CSP blocks all external resources."""

import json
import math
import re
import secrets
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from heldout_core.formatting import format_count, format_list
from heldout_core.report.formatting import format_timestamp

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'nonce-{nonce}'; "
    "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
)
_INLINE_CODE = re.compile(r'`([\w.]+|"\w+": [^`]+)`')


def _format_spec(spec: dict[str, Any]) -> str:
    """Format `spec` as JSON with one line per field and per study. Full indentation is too long."""

    def to_json(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    field_lines = [
        f"  {to_json(name)}: {to_json(value)}" for name, value in spec.items() if name != "studies"
    ]
    if studies := spec.get("studies"):
        study_lines = ",\n".join(f"    {to_json(study)}" for study in studies)
        field_lines.append(f'  "studies": [\n{study_lines}\n  ]')
    return "{\n" + ",\n".join(field_lines) + "\n}"


def _format_inline_code(text: str) -> Markup:
    """Escape `text`, and convert field names and spec lines between backticks to <code>."""
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(_INLINE_CODE.split(text))
    )


def _format_duration(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 90 else f"{round(seconds / 60)} min"


_TEMPLATES = Environment(
    loader=PackageLoader("heldout_api.pages"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["spec_text"] = _format_spec
_TEMPLATES.filters["with_code"] = _format_inline_code
_TEMPLATES.filters.update(
    format_count=format_count,
    duration=_format_duration,
    format_list=format_list,
    # Unlike `tojson`, this is escaped for an attribute.
    json_value=json.dumps,
    timestamp=lambda moment: format_timestamp(moment.timestamp()),
)


def render_page(template: str, **values: Any) -> HTMLResponse:
    nonce = secrets.token_urlsafe(12)
    headers = {
        "Content-Security-Policy": CONTENT_SECURITY_POLICY.format(nonce=nonce),
        "Cache-Control": "no-store",
    }
    html = _TEMPLATES.get_template(template).render(values, nonce=nonce)
    return HTMLResponse(html.encode(errors="replace"), headers=headers)


def render_site_page(request: Request, template: str, **values: Any) -> HTMLResponse:
    """Render a page of `layout.html`. Its URLs are relative, since a proxy may add a prefix."""
    root = "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"
    return render_page(template, root=root, caller=getattr(request.state, "caller", None), **values)
