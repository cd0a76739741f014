import pytest

from memviewer.common.errors import MemviewerError
from memviewer.common.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 8 * 2**30) for text in ("8GiB", "8 gib", "8g", "8G", "8Gi", " 8\u00a0GiB ")),
        *((text, 8 * 10**9) for text in ("8 GB", "8gb")),
        ("1.5g", 3 * 2**29),
        (".5 MiB", 2**19),
        ("500MB", 500 * 10**6),
        ("4096", 4096),
        ("12 bytes", 12),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1g", "1,5 GB", "8 GBs", "nan", "1e999", "9" * 400])
def test_what_is_no_size_or_is_ambiguous_is_refused(text):
    with pytest.raises(MemviewerError, match="is not a size"):
        parse_bytes(text)


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 B"), (191657, "187 KiB"), (2**30 - 1, "1.00 GiB"), (None, "unknown")]
)
def test_sizes_are_written_with_three_digits(size, text):
    assert format_bytes(size) == text
