"""Errors speak in keywords in Python, and keep their flags for the command line."""

import pickle
import typing

import pytest

import lrpipe
from lrpipe.design.scope import UnknownColumn
from lrpipe.errors import InputError
from lrpipe.options.groups import HINTS, flag


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("Fix it, or pass --bad-rows skip.", 'Fix it, or pass bad_rows="skip".'),
        ("Add --no-intercept.", "Add intercept=False."),
        ("and --memory is 1GB. Pass --memory 2GB.", 'and memory is 1GB. Pass memory="2GB".'),
        ("pass --na-values=-9.", 'pass na_values="-9".'),
        ("pass --na-values .a. If", 'pass na_values=".a". If'),
        ("pass --comment '#'. Or pass --comment none.", 'pass comment="#". Or pass comment="none".'),
        ("a false --where, then", "a false where, then"),
        ("--exclude only narrows the `.`", "exclude only narrows the `.`"),
        ("pass --categorical zone, or", 'pass categorical="zone", or'),
        ("pass --categorical 'it'\"'\"'s é'.", 'pass categorical="it\'s é".'),
        ("or pass --weights instead.", "or pass weights instead."),
        ("Pass --date-order dmy, mdy or ymd", 'Pass date_order="dmy", "mdy" or "ymd"'),
        ("Pass --decimal . or --decimal ,.", 'Pass decimal="." or decimal=",".'),
        ("--interval 1.5 must lie", "interval=1.5 must lie"),
        ("--out tips.txt must end", 'out="tips.txt" must end'),
        ('--formula "y ~ --a" is wrong', 'formula="y ~ --a" is wrong'),
        ('"5" nail" is not "a --where b". Pass --target.', '"5" nail" is not "a --where b". Pass target.'),
        ("Run `lrpipe fit --json`, or pass --seed.", "Run `lrpipe fit --json`, or pass seed."),
    ],
)
def test_flags_become_keywords(flags, keywords):
    error = pickle.loads(pickle.dumps(InputError(flags)))
    assert (str(error), error.message) == (keywords, flags)


@pytest.mark.parametrize(
    "text", ["Make one with: lrpipe run DATA --workspace ws", "a--b.csv or --old.csv", "There are: --a, --b."]
)
def test_commands_and_names_stay_as_they_are(text):
    assert str(InputError(text)) == text


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def test_every_choice_of_every_option_is_known_for_a_value():
    pairs = [(name, choice) for name, hint in HINTS.items() for choice in choices(hint)]
    assert ("solver", "cg") in pairs
    for name, choice in pairs:
        assert str(InputError(f"{flag(name)} {choice} is needed")) == f'{name}="{choice}" is needed'


def test_an_error_that_composes_its_message_has_both_forms():
    error = pickle.loads(pickle.dumps(UnknownColumn("--where", "x", ["yy"])))
    assert error.message == "--" + str(error) == '--where has no column "x". There are: yy.'


def test_the_library_refuses_in_keywords():
    with pytest.raises(InputError, match=r"^l1_ratio needs a penalty\. Add alpha\.$"):
        lrpipe.fit("rows.csv", target="y", l1_ratio=1)
