"""Decompresses a file, and decodes it into lines of text."""

import gzip
import re
import shutil
import zlib
from collections.abc import Iterator
from itertools import filterfalse, islice
from pathlib import Path

from turbohtml.detect import Detection, detect

from warmfm.errors import InvalidInput
from warmfm.files.staging_table import MAX_LINE_BYTES

_BLOCK_SIZE = 2**18
# Enough to identify a code page. An invalid byte after the sample cannot affect detection, so the
# sample is no larger than necessary.
_SAMPLE_LINE_COUNT = 20
# The Python codec for each candidate's WHATWG name. Baltic code pages are omitted because short
# Western text is mistaken for them.
_CODECS = {
    "UTF-8": "utf-8",
    "UTF-8-SIG": "utf-8",
    "UTF-16LE": "utf-16-le",
    "UTF-16BE": "utf-16-be",
    **{f"windows-{code_page}": f"cp{code_page}" for code_page in (874, *range(1250, 1257))},
    "ISO-8859-2": "iso8859-2",
    "KOI8-U": "koi8-u",
    "Shift_JIS": "cp932",
    "EUC-JP": "euc-jp",
    "EUC-KR": "cp949",
    "GBK": "gb18030",
    "Big5": "cp950",
}
# With a threshold of 0, a sample that fits no candidate is reported as windows-1252. UTF-8 with an
# invalid byte is such a sample.
_DETECTION_OPTIONS = Detection(threshold=0.01, allowed=frozenset(_CODECS))
# The detector scores letter pairs, so English text whose only non-ASCII bytes are symbols scores 0
# in every code page and stays below the threshold. It has no option for a prior, so the sample ends
# in a word that is valid in every candidate and scores slightly highest in windows-1252.
_WINDOWS_1252_PRIOR = b" W\xc4\xa6A "
# The byte of `£` is the letter `Ł` in windows-1250, which the detector scores even in `£2.95`.
_ISOLATED_POUND_SIGN = re.compile(rb"(?<![A-Za-z\x80-\xff])\xa3(?![A-Za-z\x80-\xff])")


def stage_input_file(path: Path, directory: Path) -> Path:
    """Link or decompress `path` into `directory`, under a name that is not a glob or a URL."""
    staged_path = directory / "input"
    with path.open("rb") as file:
        is_gzip = file.peek(2)[:2] == b"\x1f\x8b"
        if path.is_file() and not is_gzip:
            staged_path.symlink_to(path.resolve())
            return staged_path
        try:
            with staged_path.open("wb") as staged_file:
                shutil.copyfileobj(gzip.GzipFile(fileobj=file) if is_gzip else file, staged_file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InvalidInput(f"the gzip file is damaged or cut short: {error}") from None
    return staged_path


def detect_encoding(path: Path) -> str:
    """Return the name of the file's Python codec.

    Without a match it is UTF-8, and the readers report each line that is invalid in it.
    """
    sample = b"".join(islice(_iter_non_ascii_lines(path), _SAMPLE_LINE_COUNT))
    # An HTML <meta charset> tag in a cell does not declare the encoding of the file.
    sample = sample.replace(b"<", b" ")
    sample = _ISOLATED_POUND_SIGN.sub(b"\xa4", sample)
    match = detect(sample + _WINDOWS_1252_PRIOR, _DETECTION_OPTIONS)
    return _CODECS[match.encoding or "UTF-8"]


def _iter_non_ascii_lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_BLOCK_SIZE) + file.readline(MAX_LINE_BYTES), b"")
        for block in filterfalse(bytes.isascii, blocks):
            yield from filterfalse(bytes.isascii, block.splitlines(keepends=True))


def iter_lines(path: Path, encoding: str, newline: str | None = None) -> Iterator[str]:
    """Yield decoded lines, in which each invalid byte is a lone surrogate."""
    try:
        with path.open(encoding=encoding, errors="surrogateescape", newline=newline) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield from file
    except LookupError:
        raise InvalidInput(f"--encoding: {encoding!r} is not known") from None
    except UnicodeError:  # surrogates cannot represent every invalid byte of UTF-16
        raise InvalidInput(f"the file {describe_invalid_bytes(encoding)}") from None


def escape_invalid_bytes(text: str) -> str:
    """Spell out the invalid bytes in a line from `iter_lines`, as in `caf\\xe9`."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def check_decoded(line_number: int, text: str, encoding: str) -> str:
    """Return `text`, or raises InvalidInput if it had bytes that are invalid in `encoding`."""
    if escape_invalid_bytes(text) != text:
        raise InvalidInput(f"line {line_number} {describe_invalid_bytes(encoding)}")
    return text


def describe_invalid_bytes(encoding: str) -> str:
    return (
        f"is not {encoding} text; correct it, or name the file's encoding with --encoding "
        "(cp1252 for Excel on Western Windows)"
    )
