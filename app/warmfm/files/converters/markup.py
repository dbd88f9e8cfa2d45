"""Converts HTML descriptions to plain text."""

import re
from html.parser import HTMLParser

_INLINE_TAGS = {"a", "b", "em", "font", "i", "mark", "small", "span", "strong", "sub", "sup", "u"}
_INVISIBLE_TAGS = {"script", "style"}
_BLOCK_TAG_PATTERN = r"p|br|hr|div|ul|ol|li|h[1-6]|table|img|iframe|meta"
# Plain text may hold `<` and `&`, as in `width <b and R&D`.
_MARKUP = re.compile(
    rf"(?i)</[a-z][a-z0-9]*>|<(?:{_BLOCK_TAG_PATTERN})(?:\s[^<>]*)?/?>|<!--|&(?:[a-z]+|#x?\w+);"
)


def strip_markup(text: str) -> str:
    """Return `text` unchanged if it holds no tags or character references."""
    if not (("<" in text or "&" in text) and _MARKUP.search(text)):
        return text
    extractor = _TextExtractor()
    extractor.feed(text)
    extractor.close()
    return " ".join("".join(extractor.fragments).split())


class _TextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.fragments: list[str] = []
        self._is_visible = True

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_endtag(tag)
        self._is_visible = tag not in _INVISIBLE_TAGS

    def handle_endtag(self, tag: str) -> None:
        self._is_visible = True
        if tag not in _INLINE_TAGS:
            self.fragments.append(" ")

    def handle_data(self, data: str) -> None:
        if self._is_visible:
            self.fragments.append(data)
