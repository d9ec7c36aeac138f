"""Atomics, in ways whose results do not depend on the order of the iterations."""

from typing import NamedTuple

from tests.fuzz.generator.writer import I32, Store, Type

_SIGNS = {"add": "+=", "sub": "-=", "mul": "*=", "and": "&=", "or": "|=", "xor": "^="}
_INTEGER_OPS = ("add", "add", "add", "max", "min", "mul", "and", "or", "xor")
_TALLIES = ("add", "add", "add", "mul")


class Queue(NamedTuple):
    """Iterations reserve slots in `array` by counting. With buckets, each has a counter and a row of its own."""

    counter: Store
    array: str
    type: Type
    is_falling: bool


class Atomics:
    def operand(self, op, type):
        if not type.is_float:
            return self.fill("({x} | {T}(1))", type, 2) if op == "mul" else self.expression(type)
        if op in ("min", "max"):  # Which of two zeros is less is unspecified.
            return f"nonzero({self.expression(type)})"
        return self.fill("qd.select({m}, {T}(1), {T}(-1))", type, 2) if op == "mul" else self.summand(type)

    def private_atomic(self):
        """On a cell that is this iteration's alone, the old value is specified too."""
        target, type = self.target()
        if type.dtype == "u1":
            return self.line(f"{target} |= {self.expression(type)}")
        ops = ["add", "sub", "exchange", "max", "min", "mul"] + ["and", "or", "xor", "cas"] * type.is_integer
        op = self.pick(ops)
        expected = f"{self.pick([target, self.expression(type, 1)])}, " * (op == "cas")
        call = f"qd.atomic_{op}({target}, {expected}{self.operand(op, type)})"
        return self.line(call) if self.one_in(3) else self.declare(type, call)

    def tallies(self):
        """Variables for the next parallel loop to accumulate into."""
        if "queues" in self.features and self.scope.repeats == 1 and self.one_in(3):
            self.declare(I32, "qd.i32(0)", roles=("read", "count"))
        for _ in range(self.pick(range(3)) if "atomics" in self.features else 0):
            type = self.any_type()
            if type.is_float:
                self.declare(type, self.fill("qd.one({x})", type, 0), roles=("read", self.pick(_TALLIES)))
            else:
                self.declare(type, self.expression(type, 1))

    def accumulation(self):
        """One cell, a histogram or a scatter, as the indices fall."""
        type = self.any_type()
        op = self.pick(_INTEGER_OPS if type.is_integer else (*_TALLIES, "min", "max") if type.is_float else ["or"])
        if type.dtype == "f16" and op == "add" and self.scope.repeats > 40:  # It counts exactly to 2048.
            op = "max"
        is_tally = type.is_float and op in _TALLIES and self.floats != "whole"

        def fits(store):
            is_exact = not is_tally or store.roles is not None
            return type in (store.type, store.type.scalar) and is_exact and self.is_common(store)

        stores = [store for store in (*self.arrays, *self.scope.variables) if fits(store) and self.allows(store, op)]
        if stores and not self.one_in(3):
            store = self.recent(stores)
        else:  # A float sum is exact in any order only if the cells hold nothing but small whole numbers.
            store = self.new_array(type, self.extents(), *[("read", op), "small"] * is_tally)
        self.accumulate(self.cell(store, type, op), type, op, is_tally)

    def stencil_scatter(self):
        """Additions to cells that lie side by side, from a base that differs between iterations."""
        array, base = self.allocate(I32, (4, 24), "small"), self.declare(I32, self.below(16), roles=("read",))
        row = self.declare(I32, self.below(3), roles=("read",))
        for _ in range(self.pick([3, 2, 6, 12])):
            cell = f"{array}[{row} + {self.pick([0, 0, 1])}, {base} + {self.pick(range(6))}]"
            self.line(f"{cell} {self.pick(['+=', '+=', '-='])} {base} * {self.pick(range(1, 9))} + {self.literal(I32)}")

    def row_total(self):
        """Accumulates into a cell that all iterations of a row share, and perhaps those of other rows."""
        row, type = self.pick(self.scope.loop.axes[:-1]), Type(self.pick(["i32", "i32", "u8", "i64", "f32"]))
        op = self.pick(_INTEGER_OPS if type.is_integer else ["add", "max"])
        array, index = self.allocate(type, (row.span,), "small"), row.from_zero
        self.accumulate(f"{array}[{self.pick([index, index, f'({index}) // 2'])}]", type, op, type.is_float)

    def accumulate(self, cell, type, op, is_tally=False):
        operand = self.operand(op, type)
        if is_tally and op == "add":
            operand = f"qd.floor(small({operand}))" if not self.one_in(3) else f"{type.scalar}(1)"
        op = self.pick(["add", "add", "sub"]) if op == "add" else op
        if op in _SIGNS and (type.dtype == "u1" or not self.one_in(3)):
            self.line(f"{cell} {_SIGNS[op]} {operand}")
        elif op == "add" and type.is_integer and not type.shape and "[" in cell and self.one_in(4):
            self._add_by_swapping(cell, operand)
        else:
            self.line(f"qd.atomic_{op}({cell}, {operand})")

    def _add_by_swapping(self, cell, operand):
        old = self.name("x")
        with self.nested("while True"):
            self.line(f"{old} = qd.volatile_load({cell})")
            with self.nested(f"if qd.atomic_cas({cell}, {old}, {old} + {operand}) == {old}"):
                self.line("break")

    def common_store(self):
        """A plain store to a common cell is no race if all store the same value, or if only one iteration stores."""
        type, role = self.any_type(), self.pick(["mark", self.name("writer")])
        stores = [*self.arrays, *self.scope.variables]
        stores = [
            store for store in stores if store.type == type and self.is_common(store) and self.allows(store, role)
        ]
        store = self.recent(stores) if stores and not self.one_in(4) else self.new_array(type, self.extents())
        if role == "mark":
            return self.line(f"{self.cell(store, type, role)} = {type.scalar}(1)")
        tests = [
            f"{axis.from_zero} == {self.pick([0, axis.span // 2, axis.span - 1])}" for axis in self.scope.loop.axes
        ]
        with self.nested(f"if {' and '.join(tests)}"):
            return self.line(f"{self.cell(store, type, role)} = {self.expression(type)}")

    def reservation(self):
        """Appends to a queue. Its array is compared without regard to order, and no kernel reads it."""
        loop = self.scope.loop
        queues = [queue for queue in loop.queues if queue.counter in (*self.arrays, *self.scope.variables)]
        if not queues or self.one_in(3):
            loop.queues += (queues := [self._new_queue()])
        queue, slot, step = self.pick(queues), self.name("x"), self.name("i")
        counter_type = queue.counter.type
        bucket = [self.declare(I32, f"qd.cast({self.index(n, 1)}, qd.i32)", ("read",)) for n in queue.counter.extents]
        count = self.pick(["1", "1", "1", "2", "any"])
        if count == "any":
            count = self.declare(I32, f"{self.expression(I32, 1)} % 3", ("read",))
        counter, amount = queue.counter.spellings[0](bucket), f"qd.cast({count}, {counter_type})"
        if queue.is_falling:
            self.line(f"{slot} = {self.capacity} - 1 + int(qd.atomic_sub({counter}, {amount}))")
        else:
            self.line(f"{slot} = qd.atomic_add({counter}, {amount if counter_type != I32 else count})")

        if self.one_in(3):
            self.body(1)

        def store(index):
            self.line(f"{queue.array}[{', '.join([*bucket, index])}] = {self.expression(queue.type)}")

        if count != "1":
            with self.nested(f"for {step} in range({count})"):
                store(f"int({slot}) {'-' if queue.is_falling else '+'} {step}")
        elif self.one_in(3):
            with self.nested(f"if {slot} < {self.capacity}"):
                store(slot)
                if self.one_in(3):
                    self.body(1)
        else:
            store(slot)

    @property
    def capacity(self):
        return 2 * self.most_work

    def _new_queue(self):
        unused = [store for store in self.scope.variables if store.roles == ("read", "count")]
        if unused and self.allows(unused[-1], "count"):
            counter = unused[-1]
        else:
            counter_type = Type(self.pick(["i32", "i32", "i64", "u32"]))
            counter = self.new_array(counter_type, self.pick([(), (), (), (1,), (3,)]), fill="zeros")
        counter.roles, self.scope.loop.roles[counter] = ("read", "counted"), "count"
        type = Type(self.pick(self.dtypes))
        array = self.allocate(type, (*counter.extents, self.capacity), "zeros", compare="'unordered'")
        return Queue(counter, array, type, counter.type.dtype != "u32" and self.one_in(6))
