"""Arrays, indices, and the roles that keep a parallel loop free of races.

The first letter of an array's name tells what it holds. `a` is floats with derivatives, and `c` floats without. `m` is
indices of a row, and `n` counters. `d` keeps what `qd.random` has drawn, and `q` is a queue, which has no order.
"""

from dataclasses import dataclass, field

from tests.fuzz.generator.writer import I32, Index, Store, Type

REAL, ROW_INDEX = Type("real"), Type("row")  # The second is an i32 that always lies within a row.
STEPS = 5  # Of a time-indexed array. A kernel uses the steps `t` to `t + 2`.


@dataclass(eq=False)
class Array:
    name: str
    type: Type
    extents: tuple
    passing: str  # "global" or "template" for a field, and otherwise "ndarray".
    is_timed: bool = False  # If so, it has one more axis in front.
    spellings: list = field(default_factory=list)  # The names by which the kernel that is being written knows it.

    @property
    def annotation(self):
        rank = len(self.extents) + self.is_timed
        return f"qd.types.ndarray({spelt(self.type)}, {rank})" if self.passing == "ndarray" else "qd.template()"


def spelt(type):
    scalar = "real" if type.scalar == REAL else "qd.i32"
    return f"qd.types.vector({type.shape[0]}, {scalar})" if type.shape else scalar


def plus(text, offset):
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text


class Places:
    def allocate(self, name, type, extents, passing="global", is_timed=False):
        factory, shape = "ndarray" if passing == "ndarray" else "field", (STEPS,) * is_timed + extents
        companions = ", needs_grad=True, needs_dual=True" * (name[0] in "aq" or name == "loss")
        if "local_arrays" in self.features and name[0] == "a" and self.one_in(2):
            dtype = f"qd.types.struct(n=qd.i32, m={spelt(type)}, other=real)"
            self.header.append(f"{name} = qd.{factory}({dtype}, {shape}{companions}).m")
        else:
            self.header.append(f"{name} = qd.{factory}({spelt(type)}, {shape}{companions})")
        return Array(name, type, extents, passing, is_timed, [name])

    def allocate_arrays(self):
        has, row = self.features.__contains__, (self.row,)
        grid = (self.row, self.pick([3, 4, 9])) if has("grids") else row
        passings = self.pick([["global"], ["ndarray"], ["global", "template", "ndarray"]])
        kinds = [("a", REAL, grid)] * 2 + [("a", self.pick(self.types), self.pick([grid, row, ()])) for _ in range(2)]
        kinds += [("c", REAL, grid)] * has("constants") + [("m", ROW_INDEX, row)] * has("scatters")
        kinds += [("n", I32, self.pick([row, ()]))] * has("counters")
        self.arrays = [self.allocate("loss", REAL, ())]
        for letter, type, extents in kinds:
            is_timed = has("time") and letter == "a" and not self.one_in(4)
            self.arrays.append(self.allocate(self.name(letter), type, extents, self.pick(passings), is_timed))

    # ------------------------------------------------------------ indices

    def index(self, extent, axis=0, depth=1):
        """It favours the neighbours of the loops' own indices."""
        indices = self.scope.indices
        kind = self.weighted({"constant": 1, "near": 8 * bool(indices), "any": 2 * (depth > 0)})
        if kind == "near":
            return self.near(indices[axis] if axis < len(indices) and self.one_in(2) else self.recent(indices), extent)
        if kind == "any" and extent == self.row and (cell := self.place(ROW_INDEX, "read", depth - 1)):
            return cell
        return f"{self.integer(depth - 1)} % {extent}" if kind == "any" else str(self.pick(range(min(extent, 4))))

    def near(self, index, extent, offset=None):
        offset = self.pick([0, 0, 0, 1, -1, 2]) if offset is None else offset
        if offset > 0 and self.one_in(2):  # The edge is the loop's, so the neighbour that it turns away from exists.
            extent = min(extent, index.low + index.span)
        text, low, end = plus(index.text, offset), index.low + offset, index.low + index.span + offset
        if low >= 0 and end <= extent:
            return text
        forms = [f"({text}) % {extent}", f"qd.min(qd.max({text}, 0), {extent - 1})"]
        if low >= 0:
            forms += [f"qd.min({text}, {extent - 1})", f"({text} if {text} < {extent} else 0)"]
        elif end <= extent:
            forms += [f"qd.max({text}, 0)", f"qd.select({text} < 0, {extent - 1}, {text})"]
        return self.pick(forms)

    # ------------------------------------------------------------ cells

    def place(self, type, use, depth=1, among=None):
        """A variable or a cell, or None if the few that were tried may not be used so.

        `use` is "read", "write", "same" for a value that all iterations store, or a commutative atomic such as "add".
        """
        arrays = self.arrays[use == "read" :]  # To read the loss would keep a parallel loop from adding to it.
        for _ in range(6):
            stores = self.pick([arrays, self.scope.variables]) if among is None else among
            if fitting := [store for store in stores if type in (store.type, store.type.scalar)]:
                store = self.pick(fitting) if isinstance(stores[0], Array) else self.recent(fitting)
                if text := self.cell(store, use, depth) if isinstance(store, Array) else self.variable(store, use):
                    if store.type != type:
                        text += f"[{self.index(store.type.shape[0], 1, depth) if self.one_in(2) else 1}]"
                    return text
        return None

    def variable(self, store: Store, use):
        loop = self.scope.loop
        if store.roles and use not in store.roles:
            return None
        if loop and store.home is not loop and (use in ("write", "same") or loop.roles.setdefault(store, use) != use):
            return None
        return store.spellings[0](())

    def cell(self, array, use, depth=1, offsets=None):
        """Each step in time has a role of its own, and so has each half of a row if the loop has split it."""
        loop, step = self.scope.loop, self.pick([0, 0, 1] if use == "read" else [1, 1, 2, 0]) * array.is_timed
        if "in_place" not in self.features and self.is_input.setdefault((array, step), use == "read") != (
            use == "read"
        ):
            return None
        half, role, extents = 0, "read", list(array.extents)
        if loop:
            if array not in loop.owned:
                loop.owned[array] = self.division(array, loop.axes)
            split, own = loop.owned[array]
            if split:
                half, extents[0] = self.pick([0, 1]), extents[0] // 2
            is_owned = use == "write" or ("in_place" in self.features and use != "same" and self.one_in(4))
            if use == "write" and not own:
                return None
            role = loop.roles.setdefault((array, step, half), "own" if own and is_owned else use)
            if role not in ("own", use):
                return None
        indices = []
        for axis, extent in enumerate(extents):
            if role == "own" and axis in own:
                indices.append(own[axis])
            elif offsets and axis < len(offsets):
                indices.append(self.near(self.scope.indices[axis], extent, offsets[axis]))
            else:
                indices.append(self.index(extent, axis, depth))
        if loop and split:
            indices[0] = plus(f"2 * ({indices[0]})", half) if split == "parity" else plus(indices[0], half * extents[0])
        return f"{self.pick(array.spellings)}[{', '.join([plus('t', step)] * array.is_timed + indices) or None}]"

    def division(self, array, axes: list[Index]):
        """How a loop splits an array's rows, if at all, and the indices that make a cell one iteration's own."""
        extents = list(array.extents)
        if len(axes) > len(extents) or any(axis.span > extent for axis, extent in zip(axes, extents)):
            return None, {}
        split = self.pick([None, "parity", "halves"]) if 2 * axes[0].span <= extents[0] else None
        extents[0] //= 2 if split else 1
        own = {}
        for number, (axis, extent) in enumerate(zip(axes, extents)):
            shifted = plus(axis.text, min(0, extent - axis.low - axis.span))
            own[number] = self.pick(
                [shifted] * 5 + [f"{extent - 1} - {axis.from_zero}", f"({axis.text} + 1) % {extent}"]
            )
        return split, own
