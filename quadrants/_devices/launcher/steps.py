"""The native form of each step. It covers the common objects, and runs the step's Python definition for the others."""

from collections.abc import Callable

from quadrants._devices.launcher.arrays import take_array
from quadrants._devices.launcher.machine import Machine, Step
from quadrants._devices.launcher.records import Opcode
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import f32, f64, i32, i64, u32


def _argument(m: Machine, step: Step) -> None:
    step.give(m.retain(m.f.call("PyTuple_GetItem", step.value, step.row["number"])))


def _attribute(m: Machine, step: Step) -> None:
    step.give(m.f.call("PyObject_GetAttr", step.value, step.row["operand"]))


def _item(m: Machine, step: Step) -> None:
    step.give(m.f.call("PyObject_GetItem", step.value, step.row["operand"]))


def _call(m: Machine, step: Step) -> None:
    step.run_definition()


def _has_type(m: Machine, step: Step) -> None:
    m.require(m.type_of(step.value).eq(step.row["operand"]))


def _is(m: Machine, step: Step) -> None:
    m.require(step.value.eq(step.row["number"]))


def _is_same(m: Machine, step: Step) -> None:
    m.require(step.value.eq(m.objects[step.row["number"]]))


def _equals(m: Machine, step: Step) -> None:
    f, value, example = m.f, step.value, step.row["operand"]
    with f.when(value.ne(example)):
        with f.when(step.row["number"].ne(0) & m.type_of(value).eq(m.type_of(example))) as is_covered:
            m.require(m.compare(value, example))
        with f.otherwise(is_covered):
            step.run_definition()


def _entries(m: Machine, step: Step) -> None:
    f = m.f
    with f.when(m.is_subclass(m.type_of(step.value), "matrix")) as is_matrix:
        m.require(m.compare(step.give(m.attribute(step.value, "shape_name")), step.row["operand"]))
        step.give(m.attribute(step.value, "entries_name"))
    with f.otherwise(is_matrix):
        step.run_definition()


def _covered_integer(m: Machine, step: Step, uncovered: Label) -> Term:
    f, kind = m.f, m.type_of(step.value)
    with f.when(kind.ne(m.world["int"]) & kind.ne(m.world["bool"])):
        f.leave_if(~m.is_subclass(kind, "numpy_integer"), uncovered)
        f.leave_if(f.call("PyIndex_Check", step.value, result=i32).eq(0), uncovered)  # As a `timedelta64` is not.
    number = f.call("PyLong_AsLongLongAndOverflow", step.value, m.temporaries.place("overflow"))
    with f.when(number.eq(-1)):
        m.require(f.call("PyErr_Occurred").eq(0))
        f.leave_if(m.temporaries["overflow"].ne(0), uncovered)
    f.leave_if((number < step.row["lowest"]) | (number > step.row["highest"]), uncovered)
    return number


def _integer_bits(m: Machine, step: Step, uncovered: Label) -> Term:
    return _covered_integer(m, step, uncovered) & step.row["mask"]


def _real_bits(m: Machine, step: Step, uncovered: Label) -> Term:
    f, kind = m.f, m.type_of(step.value)
    real = f.variable(kind.constant(0, f64))
    with f.when(kind.eq(m.world["float"]) | kind.eq(m.world["numpy_f64"]) | kind.eq(m.world["numpy_f32"])) as is_float:
        real.set(f.call("PyFloat_AsDouble", step.value, result=f64))
        f.leave_if(real.ne(real), uncovered)  # A conversion may change the bits of a NaN.
    with f.otherwise(is_float):
        real.set(_covered_integer(m, step, uncovered).cast(f64))
    return step.row["mask"].eq(-1).select(real.bitcast(i64), real.cast(f32).bitcast(u32).cast(i64))


def _number(m: Machine, step: Step) -> None:
    m.block[step.row["number"]] = m.f.call("PyLong_AsUnsignedLongLongMask", step.run_definition())


def _number_by(bits: Callable[[Machine, Step, Label], Term]) -> Callable[[Machine, Step], None]:
    def take(m: Machine, step: Step) -> None:
        with m.f.labelled() as done:
            with m.f.labelled() as uncovered:
                m.block[step.row["number"]] = bits(m, step, uncovered)
                m.f.leave(done)
            _number(m, step)

    return take


NATIVE_FORMS: dict[Opcode, Callable[[Machine, Step], None]] = {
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
