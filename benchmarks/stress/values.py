"""Values for a field: mostly at the edges of its declared type, and sometimes of another type."""

import random
from typing import Any

from msgspec import inspect

from rollserve import limits

_WORDS = (
    "the",
    "cat",
    "Berlin",
    "é",
    "파랑",
    "😀",
    "世界",
    "\n",
    "  ",
    "\0",
    "[MASK]",
    "<|im_end|>",
    "{}",
    '"',
    "\\",
    ",",
)
_JUNK = (
    None,
    True,
    -1,
    0,
    2**31,
    2**40,
    2**64,
    -(2**63),
    1e308,
    1e-320,
    "",
    "a",
    "-1",
    "nan",
    [],
    [[]],
    {},
    {"": None},
)
_LARGEST_LIST = 1 << 26  # in characters
_LONG_LENGTHS = (1 << 15, 1 << 18, limits.SHORT_TEXT_LENGTH, limits.MAX_INPUT_LENGTH, limits.MAX_PROMPT_BYTES)


def near(rng: random.Random, limit: int) -> int:
    return limit + rng.choice([-1, 0, 0, 1])


def text(rng: random.Random) -> str:
    """One text in twenty is about as long as a small model's window, and one in a thousand is near a limit."""
    fate = rng.random()
    if fate < 0.001:
        piece, length = rng.choice(["a", " ", "a ", "é", "😀", "the cat sat. "]), near(rng, rng.choice(_LONG_LENGTHS))
        return piece * (length // len(piece))
    if fate < 0.05:
        return "word " * (rng.choice([64, 128, 256, 384, 512]) + rng.randint(-6, 2))
    return " ".join(rng.choices(_WORDS, k=rng.randint(1, 8)))


def junk(rng: random.Random) -> Any:
    return rng.choice(_JUNK)


def fields(rng: random.Random, shapes: dict[str, Any]) -> dict[str, Any]:
    """A few of the fields, each with its own value. A shape is a type, or the shapes of an object."""
    chosen = rng.sample(sorted(shapes), min(len(shapes), rng.choice([0, 1, 1, 2, 2, 3, 5])))
    return {
        name: fields(rng, shape) if isinstance(shape := shapes[name], dict) else value(rng, _describe(shape))
        for name in chosen
    }


def shapes_of(struct: type) -> dict[str, Any]:
    return {field.name: field.type for field in inspect.type_info(struct).fields}


def value(rng: random.Random, kind: inspect.Type, *, is_item: bool = False) -> Any:
    if not is_item and rng.random() < 0.06:
        return junk(rng)
    match kind:
        case inspect.UnionType():
            kinds = [each for each in kind.types if not isinstance(each, inspect.NoneType)]
            return value(rng, rng.choice(kinds), is_item=True)
        case inspect.LiteralType():
            return rng.choice(kind.values)
        case inspect.BoolType():
            return rng.random() < 0.5
        case inspect.IntType() | inspect.FloatType():
            return _number(rng, kind)
        case inspect.StrType():
            is_long = kind.max_length and rng.random() < (0.2 if kind.max_length <= 4096 else 0.002)
            return "a" * near(rng, kind.max_length) if is_long else rng.choice([*_WORDS, "simple", "sigmoid", "user"])
        case inspect.ListType():
            item = value(rng, kind.item_type, is_item=True)
            return [item] * min(_count(rng, kind), _LARGEST_LIST // len(repr(item)))
        case inspect.TupleType():
            return [value(rng, each, is_item=True) for each in kind.item_types]
        case inspect.DictType():
            return dict.fromkeys(map(str, range(_count(rng, kind))), value(rng, kind.value_type, is_item=True))
        case inspect.StructType():
            present = (field for field in kind.fields if field.required or rng.random() < 0.4)
            return {field.name: value(rng, field.type, is_item=True) for field in present}
    return junk(rng)


def _describe(shape: Any) -> inspect.Type:
    return shape if isinstance(shape, inspect.Type) else inspect.type_info(shape)


def _number(rng: random.Random, kind: inspect.IntType | inspect.FloatType) -> float:
    least = next((bound for bound in (kind.ge, kind.gt) if bound is not None), -(2**64))
    most = 2**64 if kind.le is None else kind.le
    if isinstance(kind, inspect.FloatType):
        return rng.choice([least, most, most, least + 1e-9, 1e-300, 0.5, 1, most * 1.001])
    if rng.random() < 0.6:
        return min(most, max(least, rng.choice([1, 2, 2, 3, 5])))
    return rng.choice([least, least - 1, most, most + 1, near(rng, min(most, rng.choice([16, 64, 256, 512])))])


def _count(rng: random.Random, kind: inspect.ListType | inspect.DictType) -> int:
    is_long = kind.max_length and rng.random() < (0.2 if kind.max_length <= 1024 else 0.01)
    return near(rng, min(kind.max_length, 1 << 14)) if is_long else rng.choice([0, 1, 1, 2, 3])
