"""The pickled records of quantised types and fields. The guide's page on storage states their format."""

from typing import Any

from quadrants._quant.fields import QuantMatrixField, QuantScalarField
from quadrants._quant.formats import FixedFormat, FloatFormat, IntFormat, QuantFormat
from quadrants._quant.members import PackedMember
from quadrants._quant.packing import Packing
from quadrants._quant.types import QuantType
from quadrants._storage.pickling import Record, add_kind
from quadrants_codegen.ir.types import BY_NAME

_VERSION = 2  # The first version of the format that has these kinds.
_FORMATS: dict[str, Any] = {"int": IntFormat, "fixed": FixedFormat, "float": FloatFormat}


def _format_record(format: QuantFormat) -> Record:
    kind = next(name for name, kind in _FORMATS.items() if kind is type(format))
    return vars(format) | {"kind": kind, "compute": format.compute.name}


def _format(kind: str, compute: str, **details: Any) -> QuantFormat:
    return _FORMATS[kind](compute=BY_NAME[compute], **details)  # type: ignore[no-any-return]


def _packing_record(packing: Packing) -> Record:
    members = [(_format_record(each.format), each.start, each.exponent_start) for each in packing.members]
    return {"words": packing.words, "members": members, "block": packing.word_shape, "offset": packing.array_offset}


def _packing(words: Any, members: Any, block: Any, offset: Any) -> Packing:
    return Packing(words, [PackedMember(_format(**format), *starts) for format, *starts in members], block, offset)


def _field_record(field: QuantScalarField) -> Record:
    ((packing, member),) = field._locations()
    return {"packing": packing, "member": packing.members.index(member), "name": field._name}


def _field(packing: Packing, member: int, name: str) -> QuantScalarField:
    format = packing.members[member].format
    made = QuantScalarField(QuantType((format,)), format, name)
    made._location = packing, packing.members[member]
    return made


def add_kinds() -> None:
    add_kind(
        _VERSION,
        "quantised type",
        (QuantType,),
        lambda type: {"formats": [*map(_format_record, type._formats)], "shape": type._shape},
        lambda formats, shape: QuantType(tuple(_format(**format) for format in formats), shape),
    )
    add_kind(_VERSION, "packing", (Packing,), _packing_record, _packing)
    add_kind(_VERSION, "quantised field", (QuantScalarField,), _field_record, _field)
    add_kind(
        _VERSION,
        "quantised matrix field",
        (QuantMatrixField,),
        lambda field: {"entries": field._entries, "element_shape": field._element_shape, "name": field._name},
        QuantMatrixField,
    )
