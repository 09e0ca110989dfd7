"""Options as people write them."""

import pytest

from lrpipe.errors import InputError
from lrpipe.options.parsing import make_settings, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("768MB", 768e6), (" 1.5 gb ", 1.5e9), ("2G", 2e9), ("2GiB", 2**31), ("3Mi", 3 * 2**20)]
)
def test_sizes_are_decimal_or_binary(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["4", "GB", "-1GB", "4 bananas", ""])
def test_a_size_needs_a_number_and_a_unit(text):
    with pytest.raises(InputError, match="is not a size"):
        make_settings({"memory": text})


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("test_size", 1, "a number from 0 and below 1"),
        ("max_rows", "0", "a whole number from 1 or 'auto'"),
        ("intercept", "perhaps", "true or false"),
        ("decay", "1", "two positive numbers"),
    ],
)
def test_a_refusal_says_what_the_option_takes(name, value, accepted):
    with pytest.raises(InputError, match=f"It takes {accepted}"):
        make_settings({name: value})


def test_text_is_converted():
    options = {"features": "a, b", "delimiter": "tab", "no-intercept": True, "alpha": "0.5", "seed": "3"}
    expected = {"features": ["a", "b"], "delimiter": "\t", "intercept": False, "alpha": 0.5, "seed": 3}
    assert make_settings(options).options() == expected
