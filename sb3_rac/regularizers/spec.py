"""The parser for spec strings such as "0.3*cos + exp(q=2)". Nothing is ever evaluated."""

import inspect
import math
import re
from typing import NoReturn

from sb3_rac.parsing import suggest_choice
from sb3_rac.regularizers.base import Regularizer
from sb3_rac.regularizers.combinations import Min, Sum
from sb3_rac.regularizers.families import Cos, Exp, Shannon, Tsallis

MAX_LENGTH = 2000
MAX_DEPTH = 20

_FAMILIES: dict[str, type[Regularizer]] = {"shannon": Shannon, "tsallis": Tsallis, "exp": Exp, "cos": Cos}
_CONSTANTS = {"pi": math.pi, "π": math.pi, "e": math.e}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_TOKEN = re.compile(rf"{_NUMBER}|[^\W\d]\w*|\S")


def make_regularizer(spec: str | Regularizer | type[Regularizer]) -> Regularizer:
    """Parse a spec string, or check and return a regularizer of your own."""
    if isinstance(spec, str):
        spec = _Parser(spec).parse()
    if isinstance(spec, type) and issubclass(spec, Regularizer):
        spec = spec()
    if not isinstance(spec, Regularizer):
        raise ValueError(f"regularizer must be a spec string such as 'tsallis' or a Regularizer, but got {spec!r}.")
    spec.check()
    if spec.is_built_in:
        _Parser(str(spec)).parse()  # it will be saved as this text, so the text must be within the limits too
    return spec


class _Parser:
    """sum = product {"+" product};  product = factor {("*" | "/") factor};  factor = number | call | "(" sum ")"."""

    def __init__(self, spec: str) -> None:
        if len(spec) > MAX_LENGTH:
            raise ValueError(f"A regularizer spec is limited to {MAX_LENGTH} characters, but this has {len(spec)}.")
        self._spec = spec
        self._tokens = ["", *reversed(_TOKEN.findall(spec.lower()))]
        self._depth = 0

    def parse(self) -> Regularizer:
        regularizer = self._require_regularizer(self._parse_sum())
        self._expect("")
        return regularizer

    def _parse_sum(self) -> float | Regularizer:
        self._depth += 1
        if self._depth > MAX_DEPTH + 1:
            self._fail(f"nesting is limited to {MAX_DEPTH} levels.")
        terms = [self._parse_product()]
        while self._accept("+"):
            terms.append(self._parse_product())
        self._depth -= 1
        return terms[0] if len(terms) == 1 else Sum(*((1, self._require_regularizer(term)) for term in terms))

    def _parse_product(self) -> float | Regularizer:
        factors = [self._parse_factor()]
        while self._tokens[-1] in ("*", "/"):
            if self._tokens.pop() == "*":
                factors.append(self._parse_factor())
            else:
                factors.append(1 / (self._require_number(self._parse_factor()) or self._fail("division by zero.")))
        regularizers = [factor for factor in factors if isinstance(factor, Regularizer)]
        weight = math.prod(factor for factor in factors if not isinstance(factor, Regularizer))
        if len(regularizers) > 1:
            self._fail("a product of regularizers is not a regularizer.")
        if not regularizers:
            return weight
        return regularizers[0] if weight == 1 else Sum((weight, regularizers[0]))

    def _parse_factor(self) -> float | Regularizer:
        sign = "-" if self._accept("-") else ""
        token = self._tokens[-1]
        if re.fullmatch(_NUMBER, token):
            return float(sign + self._tokens.pop())
        if sign:
            self._fail("weights and parameters cannot be negative.")
        if token in _CONSTANTS:
            return _CONSTANTS[self._tokens.pop()]
        if self._accept("("):
            inner = self._parse_sum()
            self._expect(")")
            return inner
        if self._accept("min"):
            self._expect("(")
            terms = [self._require_regularizer(value) for _, value in self._parse_arguments(names=[])]
            return Min(*terms) if len(terms) > 1 else self._fail("min needs at least two regularizers.")
        if token in _FAMILIES:
            return self._parse_family(self._tokens.pop())
        if token.isidentifier():
            self._fail(f"unknown name {token!r}. {suggest_choice(token, [*_FAMILIES, 'min'])}")
        self._fail(f"expected one of {', '.join(_FAMILIES)}, but found {_describe_token(token)}.")

    def _parse_family(self, family: str) -> Regularizer:
        names = list(inspect.signature(_FAMILIES[family]).parameters)
        arguments = self._parse_arguments(names) if self._accept("(") else []
        if len(arguments) > len(names):
            self._fail(f"{family} takes {' and '.join(names) or 'no parameters'}, but got {len(arguments)} values.")
        values = {name or position: self._require_number(value) for (name, value), position in zip(arguments, names)}  # noqa: B905
        if len(values) < len(arguments):
            self._fail(f"a parameter of {family} is given twice.")
        return _FAMILIES[family](**values)

    def _parse_arguments(self, names: list[str]) -> list[tuple[str | None, float | Regularizer]]:
        arguments = []
        while not self._accept(")"):
            name = None
            if self._tokens[-2:-1] == ["="]:
                name = self._tokens.pop().replace("θ", "theta")
                self._expect("=")
                if name not in names:
                    self._fail(f"unknown parameter {name!r}. {suggest_choice(name, names) if names else ''}")
            arguments.append((name, self._parse_sum()))
            if not self._accept(","):
                self._expect(")")
                break
        return arguments

    def _require_number(self, value: float | Regularizer) -> float:
        return self._fail(f"expected a number, but found {value}.") if isinstance(value, Regularizer) else value

    def _require_regularizer(self, value: float | Regularizer) -> Regularizer:
        return value if isinstance(value, Regularizer) else self._fail(f"{value:g} is a number, not a regularizer.")

    def _accept(self, token: str) -> bool:
        found = self._tokens[-1] == token
        if found:
            self._tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self._fail(f"expected {_describe_token(token)}, but found {_describe_token(self._tokens[-1])}.")

    def _fail(self, reason: str) -> NoReturn:
        raise ValueError(f"Cannot read the regularizer {self._spec!r}: {reason}".rstrip())


def _describe_token(token: str) -> str:
    return repr(token) if token else "the end"
