# mypy: disable-error-code="override"
from typing import Any, TypeVar

from typing_extensions import Unpack, dataclass_transform

from quadrants._api.arrays import StructField, StructNdarray, _FieldOptions, _NdarrayOptions, _Shape
from quadrants._lang import struct as structs

__all__ = ["Struct", "dataclass", "struct"]

_T = TypeVar("_T")

class Struct(structs.Struct):
    @staticmethod
    def field(
        members: dict[str, Any],
        methods: dict[str, Any] | None = None,
        shape: _Shape | None = None,
        **options: Unpack[_FieldOptions],
    ) -> StructField[Struct]: ...

class _StructType(structs.StructType):
    def __call__(self, *args: Any, **kwargs: Any) -> Struct: ...
    def field(self, shape: _Shape | None = None, **options: Unpack[_FieldOptions]) -> StructField[Struct]: ...
    def ndarray(self, shape: _Shape, **options: Unpack[_NdarrayOptions]) -> StructNdarray: ...

def struct(**members: Any) -> _StructType: ...
@dataclass_transform(eq_default=False)
def dataclass(cls: type[_T]) -> type[_T]: ...
