"""The names of classes and conditions: one spelling for each."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal

import numpy as np
import pandas as pd

from dhyper.errors import InputError

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(?P<exponent>[eE][-+]?\d\d?)?")


def label_text(label: object) -> str:
    """A label as text, without stray spaces, and so that 1, 1.0, "+1" and "1e0" are the same. Missing is empty."""
    if pd.isna(label):
        return ""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    text = label.decode() if isinstance(label, bytes) else str(label)
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if not (number := _NUMBER.fullmatch(text)):
        return text
    digits = (f"{Decimal(text):f}" if number["exponent"] else text).lstrip("+-")
    whole, _, fraction = digits.partition(".")
    digits = f"{whole or 0}.{fraction.rstrip('0')}".removesuffix(".")
    return f"-{digits}" if text.startswith("-") and digits.strip("0") else digits


def label_texts(labels: Iterable[object], where: str) -> list[str]:
    """The labels of one table or subject.

    Side by side, "1.1" and "1.10" may be two codes, and so may "0e1" and "0e2". They are refused.
    """
    given = list(labels)
    texts = [label_text(label) for label in given]
    seen: dict[tuple[str, bool], str] = {}
    for label, text in zip(given, texts, strict=True):
        number = _NUMBER.fullmatch(label.strip()) if isinstance(label, str) else None
        if number and (number["exponent"] or "." in text):
            first = seen.setdefault((text, bool(number["exponent"])), number[0])
            if first.lstrip("+-0") != number[0].lstrip("+-0"):
                raise _two_spellings(first, where, number[0], where)
    return texts


def check_spellings(labels: Mapping[str, Iterable[str]]) -> None:
    """Refuse labels that differ only in case, in spaces and underscores, or in a number's leading zeros.

    `labels` is keyed by where they stand, in words.
    """
    seen: dict[str, tuple[str, str]] = {}
    for where, own in labels.items():
        for label in map(str, dict.fromkeys(own)):
            key = str(int(label)) if label.isdecimal() else label.casefold().replace("_", " ")
            first, first_where = seen.setdefault(key, (label, where))
            if first != label:
                raise _two_spellings(first, first_where, label, where)


def _two_spellings(first: str, first_where: str, second: str, where: str) -> InputError:
    both = f"{first!r}{'' if first_where == where else f' in {first_where}'} and {second!r} in {where}"
    return InputError(
        f"{both} look like one condition in two spellings. Spell them alike or, if they are two conditions, "
        "give them names that differ by more."
    )
