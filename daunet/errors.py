"""`DaunetError`, and helpers that match the names that users type and list items in messages."""

import importlib.util
import re
import unicodedata
from collections.abc import Iterable, Sequence

MAX_LISTED_ITEMS = 5


class DaunetError(Exception):
    """Invalid input or a missing resource. The message states the cause and the remedy; commands print no traceback."""


def raise_problems(heading: str, problems: Sequence[str]) -> None:
    """Raise one DaunetError with `heading` and a line per problem, unless `problems` is empty."""
    if problems:
        raise DaunetError("\n  ".join([f"{heading}:", *problems]))


def require_extra(extra: str, module: str) -> None:
    """Raise DaunetError, naming the pip extra to install, unless `module` is importable."""
    if not importlib.util.find_spec(module):
        raise DaunetError(f'The module {module} is not installed. Run: pip install "daunet[{extra}]"')


def format_truncated_list(items: Iterable[object]) -> str:
    """Join the first MAX_LISTED_ITEMS items and count the rest, as in "a, b, c, d, e and 2 more". Empty is "none"."""
    texts = list(map(str, items))
    suffix = f" and {len(texts) - MAX_LISTED_ITEMS} more" if len(texts) > MAX_LISTED_ITEMS else ""
    return ", ".join(texts[:MAX_LISTED_ITEMS]) + suffix or "none"


def match_name(category: str, name: str, candidates: Iterable[str]) -> str:
    """Return the only result of `find_name_matches`, or raise DaunetError, calling `name` a `category` ("domain")."""
    names = list(candidates)
    matches = find_name_matches(name, names)
    if len(matches) > 1:
        raise DaunetError(f"The {category} '{name}' is ambiguous: it matches {', '.join(matches)}. Use the exact name.")
    if not matches:
        raise DaunetError(f"There is no {category} '{name}'. Choose from: {', '.join(names) or '(none)'}.")
    return matches[0]


def find_name_matches(name: str, candidates: Iterable[str]) -> list[str]:
    """Return the candidates that equal `name`: exactly if any does, else case-insensitively, else normalised."""
    names = list(dict.fromkeys(candidates))
    for normalize in (str, str.casefold, normalize_name):
        if matches := [candidate for candidate in names if normalize(candidate) == normalize(name)]:
            return matches
    return []


def normalize_name(name: str) -> str:
    """Return `name` case-folded, in Unicode NFKC, with each run of spaces, hyphens and underscores as "_"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
