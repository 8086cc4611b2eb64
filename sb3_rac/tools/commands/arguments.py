"""Command-line parsing. An argument is either read unambiguously or refused by name, and is never evaluated."""

import argparse
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import gymnasium as gym

from sb3_rac.parsing import Number, suggest_choice

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|dict\(|[^\s\[\](){},:='"]+|\S""")
_CONSTANTS = dict(true=True, yes=True, on=True, false=False, no=False, off=False, none=None, null=None) | {"~": None}
_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}", "dict(": ")"}


class ArgumentParser(argparse.ArgumentParser):
    """Reports errors in one line. Abbreviations are disabled, since `--seed 5` would mean `--seeds 5`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self.register("action", None, _StoreOrExtend)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see `{self.prog} --help`)\n")


class _StoreOrExtend(argparse.Action):
    """A repeated option extends its list, or is an error if it takes one value. argparse would keep only the last."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: str | None = None) -> None:
        given_options = vars(namespace).setdefault("given_options", set())
        if self.dest in given_options:
            if self.nargs is None:
                raise argparse.ArgumentError(self, "given more than once")
            values = getattr(namespace, self.dest) + values
        given_options.add(self.dest)
        setattr(namespace, self.dest, values)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a saved model, a checkpoint, or a zoo run directory such as logs/rac/CartPole-v1_1")
    parser.add_argument("--vec-normalize", metavar="FILE", help="VecNormalize statistics; default: those of the run")


def resolve_env_id(text: str) -> str:
    """Return the registered id that matches `text`, ignoring case if there is no exact match."""
    import rl_zoo3.import_envs  # noqa: F401  (registers Atari and other installed envs)

    matches = [text] if text in gym.registry else [name for name in gym.registry if name.lower() == text.strip().lower()]
    if len(matches) != 1:
        hint = suggest_choice(text, matches or gym.registry)
        raise ValueError(f"Unknown env {text!r}. {hint if len(hint) < 100 else 'Name its module with --gym-packages.'}")
    return matches[0]


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        try:
            return Number(low=minimum, is_integer=True)("the value", text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_integer


def build_unique_dict(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"The key {key!r} is given more than once.")
        result[key] = value
    return result


def parse_key_value(text: str) -> tuple[str, Any]:
    """Parse `key:value` or `key=value`. The value is a literal in Python's or YAML's inline syntax."""
    tokens = ["", *reversed(_TOKEN.findall(text))]  # a stack; "" marks the end
    try:
        pair = _parse_pair(tokens)
        _pop_expected(tokens, "")
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(
            f"cannot read {text!r} as key:value. {error} Separate pairs with spaces, write lists as [1, 2], "
            "and quote text that contains punctuation; the command never evaluates code."
        ) from None
    return pair


def _pop_expected(tokens: list[str], *expected: str) -> None:
    if (token := tokens.pop()) not in expected:
        names = [repr(each) if each else "the end" for each in (token, *expected)]
        raise ValueError(f"Expected {' or '.join(names[1:])}, but got {names[0]}.")


def _parse_pair(tokens: list[str]) -> tuple[Any, Any]:
    token = tokens.pop()
    key = token if token.isidentifier() else _parse_scalar(token)
    _pop_expected(tokens, ":", "=")
    return key, _parse_value(tokens)


def _parse_value(tokens: list[str]) -> Any:
    token = tokens.pop()
    if token not in _CLOSING_BRACKETS:
        return _parse_scalar(token)
    is_dict, items = token in ("{", "dict("), []
    while tokens[-1] != _CLOSING_BRACKETS[token]:
        items.append(_parse_pair(tokens) if is_dict else _parse_value(tokens))
        if tokens[-1] != _CLOSING_BRACKETS[token]:
            _pop_expected(tokens, ",", _CLOSING_BRACKETS[token])
    tokens.pop()
    return build_unique_dict(items) if is_dict else tuple(items) if token == "(" else items


def _parse_scalar(token: str) -> Any:
    if len(token) > 1 and token[0] in "'\"":
        return token[1:-1]
    if not token or token[-1] in "[](){},:='\"":
        raise ValueError(f"Expected a value, but got {repr(token) if token else 'the end'}.")
    if re.fullmatch(r"[-+]?0[\d_]+", token):
        raise ValueError(f"{token} has a leading zero, so it could be decimal, octal or text.")
    if re.fullmatch(r"[-+]?(\d+(_\d+)*|0x[\da-f]+)", token, re.IGNORECASE):
        return int(token, 0)
    try:
        return float(token.replace(".inf", "inf").replace(".nan", "nan"))
    except ValueError:
        return _CONSTANTS.get(token.lower(), token)
