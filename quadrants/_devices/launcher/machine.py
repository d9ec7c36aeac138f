"""The state of the native executor during one launch, and helpers that emit its calls of CPython's API."""

import contextlib
import ctypes
import sysconfig
from collections.abc import Iterator
from typing import ClassVar

from quadrants._devices.dlpack import DLTensor
from quadrants._devices.launcher.records import ArrayInfoRecord, ArrayRecord, KnownObjects, ObjectHead, PlanRecord
from quadrants_codegen.cpu.host import HostFunction, Record, WordTable
from quadrants_codegen.ir.attributes import Label
from quadrants_codegen.ir.term import Term
from quadrants_codegen.ir.types import i32, void

_EQUAL = 2  # CPython's `Py_EQ`.
_CRITICAL_SECTION_BYTES = 16
_MOST_ON_STACK = 1536  # This is in bytes. Windows would need a stack probe for a frame of more than a page.


class Temporaries(ctypes.Structure):
    """Room for the arguments and results that C functions pass by address."""

    _fields_: ClassVar = [("arguments", ctypes.c_int64 * 2), ("overflow", ctypes.c_int), ("tensor", DLTensor)]


def record_at(f: HostFunction, structure: type[ctypes.Structure], table: Term, number: Term) -> Record:
    """Returns item `number` of the C array of `structure` that begins at the address `table`."""
    return Record(f, structure, table + number * ctypes.sizeof(structure))


class TemporaryMemory:
    """Memory that is on the stack if it is small, and otherwise on the heap. `address` is 0 if there was none."""

    def __init__(self, f: HostFunction, nbytes: Term) -> None:
        self.f, self._is_large = f, nbytes > _MOST_ON_STACK
        address = f.variable(f.reserve(_MOST_ON_STACK))
        with f.when(self._is_large):
            address.set(f.call("PyMem_Malloc", nbytes))
        self.address = Term(f.b, address.node)

    def free(self) -> None:
        with self.f.when(self._is_large):
            self.f.call("PyMem_Free", self.address, result=void)


class Machine:
    """The state of one native launch, with methods that emit the executor's basic operations.

    Each launch has a workspace of its own, since a step may run Python code, during which other launches may start.
    """

    # A jump to this label hands the launch to the Python executor, so nothing may have had an effect before the jump.
    declined: Label

    def __init__(self, f: HostFunction, plan_handle: Term) -> None:
        self.f = f
        self.plan = plan = Record(f, PlanRecord, self.open(plan_handle))
        self.known = Record(f, KnownObjects, plan["known"])
        arrays = plan["array_count"]
        # The sizes in bytes of the workspace's parts, in the order of the attributes below.
        sizes = [
            arrays.constant(ctypes.sizeof(Temporaries)),
            plan["word_count"] * 8,
            (plan["step_count"] + 1) * 8,
            arrays * 8,
            arrays * 8,
            arrays * ctypes.sizeof(ArrayInfoRecord),
            arrays,
        ]
        self.workspace = TemporaryMemory(f, sum(sizes[1:], sizes[0]))
        starts = [self.workspace.address]
        for size in sizes[:-1]:
            starts.append(starts[-1] + size)
        self.temporaries = Record(f, Temporaries, starts[0])
        self.pack = WordTable(f, starts[1])  # The argument pack.
        # The tuple of arguments, and then an owned reference or 0 for each step.
        self.objects = WordTable(f, starts[2])
        self.infos = WordTable(f, starts[3])  # The address of each array's `ArrayInfoRecord`.
        self.order = WordTable(f, starts[4])  # The arrays' numbers, sorted by address.
        self.foreign_infos = starts[5]  # Room for the `ArrayInfoRecord` of arrays that have no descriptor.
        self.key = starts[6]  # The address of the variant's key, which has a byte for each array.
        # A Python list of the PyTorch tensors that the kernel writes, or 0 while there is none.
        self.written_tensors = f.variable(0)

    def open(self, handle: Term) -> Term:
        """Returns the address of the structure that a `Handle` stands for."""
        return self.f.peek(self.f.call("PyBytes_AsString", handle))

    def array_record(self, number: Term) -> Record:
        return record_at(self.f, ArrayRecord, self.plan["arrays"], number)

    def info_of(self, number: Term) -> Record:
        return Record(self.f, ArrayInfoRecord, self.infos[number])

    def require(self, condition: Term) -> None:
        """Emits a guard, which declines the launch unless `condition` holds."""
        self.f.leave_if(~condition, self.declined)

    # ------------------------------------------------------------ Python's objects

    @contextlib.contextmanager
    def critical_section(self, thing: Term) -> Iterator[None]:
        """Holds the lock of the object `thing` on free-threaded Python, and emits nothing on other builds.

        Like the GIL, the lock is given up while its thread blocks or runs a kernel. No jump may leave this region.
        """
        if not sysconfig.get_config_var("Py_GIL_DISABLED"):
            yield
            return
        section = self.f.reserve(_CRITICAL_SECTION_BYTES)
        self.f.call("PyCriticalSection_Begin", section, thing, result=void)
        yield
        self.f.call("PyCriticalSection_End", section, result=void)

    def type_of(self, thing: Term) -> Term:
        return Record(self.f, ObjectHead, thing)["type"]

    def is_subclass(self, kind: Term, name: str) -> Term:
        """Emits a test of whether `kind` is a subclass of the class in the field `name` of `KnownObjects`."""
        return self.f.call("PyType_IsSubtype", kind, self.known[name], result=i32).ne(0)

    def compare(self, first: Term, second: Term) -> Term:
        """Emits a test of whether two objects are identical or equal. An exception declines the launch."""
        answer = self.f.variable(first.eq(second).cast(i32))
        with self.f.when(answer.eq(0)):
            answer.set(self.f.call("PyObject_RichCompareBool", first, second, first.constant(_EQUAL, i32), result=i32))
            self.require(answer >= 0)
        return answer.ne(0)

    def call(self, function: Term, *arguments: Term) -> Term:
        """Emits a call of a Python function. The result is a new reference, or 0 with an exception set."""
        table = WordTable(self.f, self.temporaries.address_of("arguments"))
        for number, argument in enumerate(arguments):
            table[number] = argument
        return self.f.call("PyObject_VectorcallDict", function, table.address, len(arguments), 0)

    def attribute(self, owner: Term, name: str) -> Term:
        """Emits `getattr`, with the string in the field `name` of `KnownObjects`. The result is like that of `call`."""
        return self.f.call("PyObject_GetAttr", owner, self.known[name])

    def retain(self, thing: Term) -> Term:
        self.f.call("Py_IncRef", thing, result=void)
        return thing

    def release(self, thing: Term) -> None:
        with self.f.when(thing.ne(0)):
            self.f.call("Py_DecRef", thing, result=void)

    def truth(self, owned: Term) -> Term:
        """Emits a test of whether a call's result is true, and releases it. An exception declines the launch."""
        self.require(owned.ne(0))
        answer = self.f.call("PyObject_IsTrue", owned, result=i32)
        self.release(owned)
        self.require(answer >= 0)
        return answer.ne(0)


class CurrentStep:
    """The step that the executor is running: its `record`, the `value` that it acts on, and its result."""

    def __init__(self, m: Machine, record: Record, number: Term) -> None:
        self.m, self.record, self._position = m, record, number + 1
        self.value = m.objects[record["source"]]
        m.objects[self._position] = 0

    def give(self, owned: Term) -> Term:
        """Makes an owned reference the step's result, in place of any earlier one. A result of 0 declines the launch.

        The launch holds the reference until it ends.
        """
        m = self.m
        m.require(owned.ne(0))
        m.release(m.objects[self._position])
        m.objects[self._position] = owned
        return owned

    def run_definition(self) -> Term:
        """Emits a call of the step's Python definition. An exception or a result of `MISMATCH` declines the launch."""
        m = self.m
        found = self.give(m.call(self.record["definition"], self.value))
        m.require(found.ne(m.known["mismatch"]))
        return found
