"""The native form of each kind of step: a fast path for common objects, which calls the definition for any other.

Each function emits the code for one `Opcode`, and `records.py` says what each opcode does. A step's *definition* is its
method `run` in `_runtime/steps.py`.
"""

from collections.abc import Callable

from quadrants._devices.launcher.arrays import take_array
from quadrants._devices.launcher.machine import CurrentStep, Machine
from quadrants._devices.launcher.records import Opcode
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, f64, i32, i64, u32


def _argument(m: Machine, step: CurrentStep) -> None:
    step.give(m.retain(m.f.call("PyTuple_GetItem", step.value, step.record["number"])))


def _attribute(m: Machine, step: CurrentStep) -> None:
    step.give(m.f.call("PyObject_GetAttr", step.value, step.record["operand"]))


def _item(m: Machine, step: CurrentStep) -> None:
    step.give(m.f.call("PyObject_GetItem", step.value, step.record["operand"]))


def _call(m: Machine, step: CurrentStep) -> None:
    step.run_definition()


def _has_type(m: Machine, step: CurrentStep) -> None:
    m.require(m.type_of(step.value).eq(step.record["operand"]))


def _is(m: Machine, step: CurrentStep) -> None:
    m.require(step.value.eq(step.record["number"]))


def _is_same(m: Machine, step: CurrentStep) -> None:
    m.require(step.value.eq(m.objects[step.record["number"]]))


def _equals(m: Machine, step: CurrentStep) -> None:
    f, value, example = m.f, step.value, step.record["operand"]
    with f.when(value.ne(example)):
        with f.when(step.record["number"].ne(0) & m.type_of(value).eq(m.type_of(example))) as is_covered:
            m.require(m.compare(value, example))
        with f.otherwise(is_covered):
            step.run_definition()


def _entries(m: Machine, step: CurrentStep) -> None:
    f = m.f
    with f.when(m.is_subclass(m.type_of(step.value), "matrix")) as is_matrix:
        m.require(m.compare(step.give(m.attribute(step.value, "shape_name")), step.record["operand"]))
        step.give(m.attribute(step.value, "entries_name"))
    with f.otherwise(is_matrix):
        step.run_definition()


def _covered_integer(m: Machine, step: CurrentStep, uncovered: Label) -> Term:
    """Emits the conversion of an integer to an i64. Another object or one out of range jumps to `uncovered`."""
    f, kind = m.f, m.type_of(step.value)
    with f.when(kind.ne(m.known["int"]) & kind.ne(m.known["bool"])):
        f.leave_if(~m.is_subclass(kind, "numpy_integer"), uncovered)
        # A `timedelta64` is a NumPy integer by class, but it cannot be converted to an index.
        f.leave_if(f.call("PyIndex_Check", step.value, result=i32).eq(0), uncovered)
    number = f.call("PyLong_AsLongLongAndOverflow", step.value, m.temporaries.address_of("overflow"))
    # CPython returns -1 for an error and for an overflow, as well as for the number -1.
    with f.when(number.eq(-1)):
        m.require(f.call("PyErr_Occurred").eq(0))
        f.leave_if(m.temporaries["overflow"].ne(0), uncovered)
    f.leave_if((number < step.record["lowest"]) | (number > step.record["highest"]), uncovered)
    return number


def _integer_bits(m: Machine, step: CurrentStep, uncovered: Label) -> Term:
    return _covered_integer(m, step, uncovered) & step.record["mask"]


def _real_bits(m: Machine, step: CurrentStep, uncovered: Label) -> Term:
    """Emits the conversion of a number to the bits of an f32 or an f64. Another object jumps to `uncovered`."""
    f, kind = m.f, m.type_of(step.value)
    real = f.variable(kind.constant(0, f64))
    with f.when(kind.eq(m.known["float"]) | kind.eq(m.known["numpy_f64"]) | kind.eq(m.known["numpy_f32"])) as is_float:
        real.set(f.call("PyFloat_AsDouble", step.value, result=f64))
        f.leave_if(real.ne(real), uncovered)  # A conversion may change the bits of a NaN.
    with f.otherwise(is_float):
        real.set(_covered_integer(m, step, uncovered).cast(f64))
    return step.record["mask"].eq(-1).select(real.bitcast(i64), real.cast(f32).bitcast(u32).cast(i64))


def _number(m: Machine, step: CurrentStep) -> None:
    m.pack[step.record["number"]] = m.f.call("PyLong_AsUnsignedLongLongMask", step.run_definition())


def _number_by(bits: Callable[[Machine, CurrentStep, Label], Term]) -> Callable[[Machine, CurrentStep], None]:
    """Returns the native form of a step that stores a scalar. It tries `bits`, and then the Python definition."""

    def take(m: Machine, step: CurrentStep) -> None:
        with m.f.labelled() as done:
            with m.f.labelled() as uncovered:
                m.pack[step.record["number"]] = bits(m, step, uncovered)
                m.f.leave(done)
            _number(m, step)

    return take


NATIVE_FORMS: dict[Opcode, Callable[[Machine, CurrentStep], None]] = {
    Opcode.ARGUMENT: _argument,
    Opcode.ATTRIBUTE: _attribute,
    Opcode.ITEM: _item,
    Opcode.CALL: _call,
    Opcode.HAS_TYPE: _has_type,
    Opcode.IS: _is,
    Opcode.IS_SAME: _is_same,
    Opcode.EQUALS: _equals,
    Opcode.ENTRIES: _entries,
    Opcode.INTEGER: _number_by(_integer_bits),
    Opcode.REAL: _number_by(_real_bits),
    Opcode.NUMBER: _number,
    Opcode.ARRAY: take_array,
}
