import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.config import values

guest = values.one_of("osv", "linux")


@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (values.size, "512", 512 << 20),
        (values.size, "1.5G", 1536 << 20),
        (values.size, "0.05g", (1 << 30) // 20),
        (values.size, "010M", 10 << 20),
        (values.size, "2 GiB", 2 << 30),
        (values.size, "64kb", 64 << 10),
        (values.size, "1T", 1 << 40),
        (values.size, "0", 0),
        (values.count, "010", 10),
        (values.seconds, "0.5", 0.5),
        (values.seconds, "90s", 90),
        (values.words, "my kernel", "my kernel"),
        (guest, "OSv", "osv"),
    ],
)
def test_good_values(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("read", "expected", "texts"),
    [
        (values.size, "a size", ["", "G", "-1", "1,5G", "1e3", "512b", "1GG", "²", "9" * 5000]),
        (values.count, "a whole number", ["", "0", "-1", "+1", "1.0", "1_0", "٣", "1\n"]),
        (values.seconds, "a number of seconds", ["", "0.0", "0s", "nan", "inf", "1m", "1ss"]),
        (values.words, "a name", ["", "a\0"]),
        (guest, "one of osv, linux", ["", "os"]),
    ],
)
def test_bad_values_say_what_was_expected(read, expected, texts):
    for text in texts:
        with pytest.raises(ValueError, match=f"^{expected}"):
            read(text)


@given(st.integers(0, 10**12), st.sampled_from(list(enumerate("KMGT", 1))))
def test_sizes_are_exact(eighths, unit):
    power, suffix = unit
    text = f"{eighths // 8}.{eighths % 8 * 125:03}{suffix}"
    assert values.size(text) == eighths * 1024**power // 8


@given(st.text(max_size=8) | st.text("0123456789.kmgibs -", max_size=8))
def test_any_text_gives_a_number_or_an_expectation(text):
    for read, least in [(values.size, 0), (values.count, 1), (values.seconds, 1e-9)]:
        try:
            sound = read(text) >= least
        except ValueError as error:
            sound = str(error).startswith("a ")
        assert sound
