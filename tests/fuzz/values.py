"""Hypothesis strategies for any value of a msgspec type, and for its encoding with damage."""

from functools import cache

import msgspec
from hypothesis import strategies as st
from msgspec import inspect as kinds

WORDS = ("a", "A", "b", "", "\0", "é\n")  # few, so that names often match one another
_EDGES = (0, 1, 2, 99, 2**31, 2**63 - 1, 2**64 - 1, -1, -(2**63))

_SCALARS = st.none() | st.booleans() | st.sampled_from(_EDGES) | st.floats() | st.sampled_from(WORDS)
_ANYTHING = st.recursive(
    _SCALARS
    | st.binary(max_size=9)
    | st.builds(msgspec.msgpack.Ext, st.integers(-1, 1), st.binary(max_size=9)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_SCALARS, inner, max_size=3),
    max_leaves=4,
)


@cache
def values(annotation):
    """All are within its constraints, so a decoder takes them."""
    return _values(kinds.type_info(annotation))


def _values(kind):
    match kind:
        case kinds.UnionType():
            return st.one_of(*map(_values, kind.types))
        case kinds.StructType() | kinds.NamedTupleType():
            return st.builds(kind.cls, **{field.name: _values(field.type) for field in kind.fields})
        case kinds.ListType():
            return st.lists(_values(kind.item_type), max_size=3)
        case kinds.VarTupleType():
            return st.lists(_values(kind.item_type), max_size=3).map(tuple)
        case kinds.SetType():
            return st.sets(_values(kind.item_type), max_size=1)  # more would encode in any order
        case kinds.TupleType():
            return st.tuples(*map(_values, kind.item_types))
        case kinds.DictType():
            return st.dictionaries(_values(kind.key_type), _values(kind.value_type), max_size=2)
        case kinds.LiteralType():
            return st.sampled_from(kind.values)
        case kinds.EnumType():
            return st.sampled_from(kind.cls)
        case kinds.IntType():
            low = -(2**63) if kind.ge is None else kind.ge
            high = min(2**64 - 1 if kind.le is None else kind.le, (kind.lt or 2**64) - 1)
            return st.sampled_from([each for each in (*_EDGES, low, high) if low <= each <= high])
        case kinds.FloatType():
            return st.floats(
                kind.ge if kind.gt is None else kind.gt, kind.le, exclude_min=kind.gt is not None
            )
        case kinds.StrType():
            return st.from_regex(kind.pattern) if kind.pattern else st.sampled_from(WORDS)
        case kinds.BytesType():
            return st.binary(min_size=kind.min_length or 0, max_size=kind.min_length or 8)
        case kinds.BoolType():
            return st.booleans()
        case kinds.NoneType():
            return st.none()
    raise NotImplementedError(kind)


@st.composite
def damaged(draw, message):
    """One part of a msgpack message is replaced by anything, and then perhaps some of its bytes."""
    holder, key = (root := [msgspec.msgpack.decode(message)]), 0
    while isinstance(part := holder[key], list | dict) and part and draw(st.integers(0, 5)):
        holder, key = part, draw(st.sampled_from(range(len(part)) if isinstance(part, list) else [*part]))
    holder[key] = draw(_ANYTHING)
    data = bytearray(msgspec.msgpack.encode(root[0]))
    for at, new in draw(st.lists(st.tuples(st.integers(0, len(data)), st.binary(max_size=2)), max_size=1)):
        data[at : at + 1] = new
    return bytes(data)
