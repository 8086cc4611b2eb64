"""Parsers for values as people type them. Each error names the parameter."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Number:
    """A parser for a number in a range. Strings are accepted, since YAML reads `1e-2` as one."""

    low: float = 0
    high: float = math.inf
    is_integer: bool = False

    def __call__(self, name: str, value: Any) -> Any:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not (self.low <= number <= self.high and math.isfinite(number)) or (self.is_integer and not number.is_integer()):
            limits = [f">= {self.low:g}"] * math.isfinite(self.low) + [f"<= {self.high:g}"] * math.isfinite(self.high)
            kind = "an integer" if self.is_integer else "a finite number"
            raise ValueError(f"{name} must be {' '.join([kind, ' and '.join(limits)]).strip()}, but got {value!r}.")
        return int(number) if self.is_integer else number


parse_non_negative = Number()
parse_fraction = Number(high=1)
parse_count = Number(low=1, is_integer=True)


@dataclass(frozen=True)
class Choice:
    """A parser for one of several lower-case names."""

    names: tuple[str, ...]

    def __call__(self, name: str, value: Any) -> str:
        text = str(value).strip().lower()
        if text not in self.names:
            raise ValueError(f"Unknown {name} {value!r}. {suggest_choice(text, self.names)}")
        return text


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or else lists them all."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."


def parse_flag(name: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise ValueError(f"{name} must be True or False, but got {value!r}.")
    return text in ("true", "1")


def to_numeric_array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        shapes = [np.shape(row) for row in value]
        row = next((index for index, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise ValueError(f"{name}: row {row} has the shape {shapes[row]}, but row 0 has {shapes[0]}.") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, but has the dtype {array.dtype}.")
    return array


def parse_automatic(name: str, value: Any, low: float = 0) -> tuple[bool, float | None]:
    """(is automatic, number), from a number, "auto" or "auto_<number>"."""
    match = re.fullmatch(r"auto(?:_(.*))?", "".join(value.split()).lower()) if isinstance(value, str) else None
    if match and match[1] is None:
        return True, None
    try:
        return match is not None, Number(low=0 if match else low)(name, match[1] if match else value)
    except ValueError:
        number = "a number >= 0" if low == 0 else "a finite number"
        raise ValueError(f"{name} must be {number}, 'auto' or like 'auto_0.1', but got {value!r}.") from None
