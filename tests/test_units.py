import pytest

from jupyter_gpu.units import format_bytes, parse_amount

GIB = 2**30


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("6GB", 6 * GIB),
        (" 6 gb ", 6 * GIB),
        ("6GiB", 6 * GIB),
        ("6g", 6 * GIB),
        (".5GB", GIB // 2),
        ("500MiB", 500 * 2**20),
        ("1.5KB", 1536),
        ("1TB", 2**40),
        ("100B", 100),
        ("80%", 8 * GIB),
        ("100 %", 10 * GIB),
    ],
)
def test_an_amount_is_read_as_people_type_it(text, size):
    assert parse_amount(text).of(10 * GIB) == size


@pytest.mark.parametrize(
    "text",
    ["", "6", "GB", "-1GB", "0GB", "0.1B", "0%", "101%", "6XB", "6GB of it", "1e3GB", "nan%"],
)
def test_anything_else_is_named_in_the_error_with_an_example(text):
    with pytest.raises(ValueError, match="6GB") as caught:
        parse_amount(text)
    assert repr(text) in str(caught.value)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1536, "1.5 KiB"),
        (150 * 2**20, "150 MiB"),
        (15 * GIB, "15.0 GiB"),
        (-2 * GIB, "-2.0 GiB"),
        (2**50, "1024 TiB"),
    ],
)
def test_bytes_are_shown_in_the_largest_unit(size, text):
    assert format_bytes(size) == text


@pytest.mark.parametrize("size", [1, 1536, 150 * 2**20, 15 * GIB])
def test_a_shown_amount_can_be_typed_back(size):
    assert parse_amount(format_bytes(size)).size == size
