"""Self-contained HTML pages from Jinja templates. Every value is escaped."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import escape

from daunet.workspace import decode_filename


def render_page(template: Path, **values: object) -> bytes:
    """Render `template` with `values` as UTF-8. It extends "frame.html", and fills the blocks `title` and `body`."""
    loader = FileSystemLoader([template.parent, Path(__file__).parent])
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return decode_filename(jinja.get_template(template.name).render(values)).encode()


def has_title(path: Path, title: str) -> bool:
    """Return whether `path` is an HTML file whose title is `title`."""
    return path.is_file() and f"<title>{escape(title)}</title>".encode(errors="replace") in path.read_bytes()
