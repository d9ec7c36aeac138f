"""Functions and types in the manner of GLSL, with complex numbers, quaternions and bit counts."""

from math import e, inf, nan, pi

from quadrants._lang.functions import (
    acos,
    asin,
    atan,
    atan2,
    cbrt,
    ceil,
    clz,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    expm1,
    ffs,
    floor,
    fns,
    hypot,
    log,
    log1p,
    log10,
    max,
    min,
    popcnt,
    pow,
    round,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from quadrants.math._complex import cconj, cdiv, cexp, cinv, clog, cmul, cpow, csqrt
from quadrants.math._elementwise import (
    clamp,
    degrees,
    fract,
    isfinite,
    isinf,
    isnan,
    log2,
    mix,
    mod,
    radians,
    sign,
    smoothstep,
    step,
)
from quadrants.math._geometry import (
    cross,
    determinant,
    distance,
    dot,
    eye,
    inverse,
    length,
    normalize,
    reflect,
    refract,
    rot_by_axis,
    rot_yaw_pitch_roll,
    rotation2d,
    rotation3d,
    scale,
    translate,
    vdir,
)
from quadrants.math._quaternions import (
    quat_conj,
    quat_from_axis_angle,
    quat_from_matrix,
    quat_mul,
    quat_rotate,
    quat_slerp,
    quat_to_matrix,
)
from quadrants.math._types import ivec2, ivec3, ivec4, mat2, mat3, mat4, uvec2, uvec3, uvec4, vec2, vec3, vec4

# fmt: off
__all__ = [
    "acos", "asin", "atan", "atan2", "cbrt", "cconj", "cdiv", "ceil", "cexp", "cinv", "clamp", "clog", "clz", "cmul",
    "cos", "cosh", "cpow", "cross", "csqrt", "degrees", "determinant", "distance", "dot", "e", "erf", "exp", "exp2",
    "expm1", "eye", "ffs", "floor", "fns", "fract", "hypot", "inf", "inverse", "isfinite", "isinf", "isnan", "ivec2",
    "ivec3", "ivec4", "length", "log", "log10", "log1p", "log2", "mat2", "mat3", "mat4", "max", "min", "mix", "mod",
    "nan", "normalize", "pi", "popcnt", "pow", "quat_conj", "quat_from_axis_angle", "quat_from_matrix", "quat_mul",
    "quat_rotate", "quat_slerp", "quat_to_matrix", "radians", "reflect", "refract", "rot_by_axis", "rot_yaw_pitch_roll",
    "rotation2d", "rotation3d", "round", "scale", "sign", "sin", "sinh", "smoothstep", "sqrt", "step", "tan", "tanh",
    "translate", "uvec2", "uvec3", "uvec4", "vdir", "vec2", "vec3", "vec4",
]
# fmt: on
