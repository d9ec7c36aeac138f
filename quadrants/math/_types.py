"""Short names for small vector and matrix types. Their entries follow the default types that `qd.init` sets."""

from quadrants import _session
from quadrants._lang.matrix_type import MatrixType, matrix, vector
from quadrants_codegen.ir.types import Type, unsigned


class _UnsignedVector(MatrixType):
    """The type of a vector of unsigned integers that are as wide as the current default integer."""

    def __init__(self, n: int) -> None:
        self._shape, self.n, self.m, self.ndim = (n,), n, 1, 1

    @property
    def _dtype(self) -> Type:
        return unsigned(_session.config().default_ip.bits)


vec2, vec3, vec4 = vector(2, float), vector(3, float), vector(4, float)
ivec2, ivec3, ivec4 = vector(2, int), vector(3, int), vector(4, int)
uvec2, uvec3, uvec4 = _UnsignedVector(2), _UnsignedVector(3), _UnsignedVector(4)
mat2, mat3, mat4 = matrix(2, 2, float), matrix(3, 3, float), matrix(4, 4, float)
