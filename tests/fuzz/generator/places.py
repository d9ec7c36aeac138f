"""Chooses cells to read and write, always in bounds, and never so that iterations race."""

import math
import re

from tests.fuzz.generator.writer import I32, Index, Type
from tests.fuzz.values import INTEGERS, bits

_PIECEWISE = [
    *["({p} + {k})", "({k} - {p})", "({p} - 3)", "({p} * 2)", "({p} + {p})", "qd.min({p}, {k})", "qd.max({p}, {k})"],
    *["({p} % {k})", "({p} // {k})", "qd.raw_mod({p}, {k})", "({p} & 63)", "({p} >> 6)", "abs({p})"],
    *["({p} if {p} < {k} else {p})", "({p} if {p} != {k} else {p})", "qd.cast(qd.cast({p}, qd.u32) % 100, qd.i32)"],
]


class Places:
    # ------------------------------------------------------------ roles

    def role_of(self, store):
        """None if it has none yet, or needs none, since no other iteration can reach it."""
        return self.scope.loop.roles.get(store) if self.scope.loop else None

    def is_common(self, store):
        return self.scope.loop is not None and store.home is not self.scope.loop

    def allows(self, store, role):
        if store.roles is not None and role not in store.roles:
            return False
        if known := self.role_of(store):
            return known == role or (known, role) == ("own", "read")
        return role != "own" or not self.is_common(store) or self._axes_of(store) is not None

    def find(self, type, role):
        """A store that has this type, or for a scalar has it as its entries. It may be a new array."""

        def fitting(stores):
            return [s for s in stores if type in (s.type, s.type.scalar) and self.allows(s, role)]

        variables, arrays = fitting(self.scope.variables), fitting(self.arrays)
        weighted = [(variables, 4), (arrays, 3), (fitting(self._owned()), 8 if "in_place" in self.features else 1)]
        groups = [stores for stores, weight in weighted if stores for _ in range(weight)]
        if not groups or (len(self.arrays) < 14 and not type.is_tile and self.one_in(5)):
            return self.array_for(type, role)
        return self.recent(self.pick(groups))

    def _owned(self):
        return [store for store in self.arrays if self.role_of(store) == "own"]

    def array_for(self, type, role):
        loop = self.scope.loop
        if self.scope.is_shared:
            return self.own_store(type, role)
        if loop and loop.is_elementwise:
            axes = loop.axes[:: self.pick([1, 1, 1, -1])]
            store = self.new_array(type, tuple(axis.span + self.one_in(12) for axis in axes))
            loop.owned[store] = {number: axis.from_zero for number, axis in enumerate(axes)}
            return store
        if loop and "batches" in self.features and not self.one_in(4):
            store = self.new_array(type, (self.pick([3, 1, 5]), *(axis.span for axis in loop.axes)))
            loop.owned[store] = {number: axis.from_zero for number, axis in enumerate(loop.axes, 1)}
            return store
        if role != "own" or not loop:
            return self.new_array(type, self.extents())
        extents = [self.extent_for(axis) for axis in loop.axes]
        if len(extents) > 1 and self.one_in(4):
            extents = [math.prod(axis.span for axis in loop.axes)]
        elif self.one_in(5):
            extents = self.shuffled([*extents, self.pick([2, 3, 4])])
        return self.new_array(type, tuple(extents))

    def cell(self, store, type, role, depth=1):
        """Gives the store its role, and returns the text of a cell, or for a scalar `type` of an entry of one."""
        loop = self.scope.loop
        if self.is_common(store) and store not in loop.roles:
            loop.roles[store] = role
            if role == "own" and store not in loop.owned:
                loop.owned[store] = self._own_indices(store)
        fixed = loop.owned.get(store, {}) if loop else {}
        indices = [fixed.get(axis) or self.index(extent, depth) for axis, extent in enumerate(store.extents)]
        text = self.pick(store.spellings)(indices)
        if type.shape == store.type.shape:
            return text
        entry = [str(self.pick(range(n))) if not self.one_in(3) else self.index(n, depth) for n in store.type.shape]
        return f"{text}[{', '.join(entry)}]"

    def load(self, type, depth):
        return self.cell(self.find(type, "read"), type, "read", depth)

    def target(self):
        """A cell that only this iteration can reach, and its type."""
        stores = [store for store in self.scope.variables if self.allows(store, "own")]
        if "in_place" in self.features and self.scope.loop and not self.one_in(4):
            stores = self._owned()
        store = self.recent(stores) if stores and not self.one_in(4) else self.find(self.any_type(), "own")
        type = self.pick([store.type, store.type.scalar])
        return self.cell(store, type, "own"), type

    # ------------------------------------------------------------ indices

    def index(self, extent, depth):
        fitting = [index for index in self.scope.indices if index.span <= extent]
        kinds = {
            "constant": 1,
            "affine": 10 * bool(fitting),
            "folded": (12 if "edges" in self.features else 3) * bool(self.scope.indices),
            "any": 3 * depth,
            "table": 6 * ("batches" in self.features and bool(self.scope.loop) and not self.scope.is_shared),
        }
        match self.weighted(kinds):
            case "table":  # An index that is loaded for each iteration, and may be the same in most.
                axis = self.scope.loop.axes[-1]
                table = self.allocate(I32, (axis.span,), self.pick(["runs", "small"]))
                return f"{table}[{axis.from_zero}] % {extent}"
            case "constant":
                return str(self.pick([0, extent - 1, extent // 2]))
            case "affine":
                return self.affine(self.recent(fitting), extent)
            case "folded":
                return self._folded(self.recent(self.scope.indices), extent)
        dtypes = [dtype for dtype in self.dtypes if dtype in INTEGERS and extent < 1 << bits(dtype) - 1]
        type = Type(self.pick(["i32", *dtypes]))
        value = self.expression(type, depth - 1)
        if extent >= 256 and self.one_in(2):
            return f"qd.cast({value}, qd.u8)"
        return self.pick([f"{value} % {type}({extent})", f"{value} & {type}({extent - 1})"])

    def affine(self, index, extent):
        """A one-to-one function of the index."""
        scale = self.pick([n for n in (1, 1, 1, 2, 3, 4) if n * (index.span - 1) < extent])
        shift = min(self.pick([0, 0, 1, 2, extent]), extent - 1 - scale * (index.span - 1))
        text = index.from_zero + f" * {scale}" * (scale > 1) + f" + {shift}" * (shift > 0)
        return f"{extent - 1} - ({text})" if self.one_in(6) else text

    def piecewise(self, index, depth):
        """A small i32 that is linear in the index, or constant, for long stretches."""
        if depth < 0:
            return f"qd.cast({index.from_zero}, qd.i32)"
        parts = {
            "p": lambda: self.piecewise(index, depth - self.pick([1, 2])),
            "k": lambda: self.bound(self.pick([64, 1, 0, 100, 130, -70, index.span // 2, index.span - 1]), I32),
        }
        return re.sub(r"\{(\w)\}", lambda found: parts[found[1]](), self.pick(_PIECEWISE))

    def _folded(self, index, extent):
        """One that follows the index for a while, and then clamps, wraps or repeats."""
        moved, last = f"({index.from_zero} + {self.pick([0, 1, -1, -3, 250])})", extent - 1
        moved = self.piecewise(index, 1) if "edges" in self.features and self.one_in(2) else moved
        forms = [f"qd.min(qd.max({moved}, 0), {last})", f"{moved} % {extent}", f"{moved} & {last}"]
        forms.append(f"({moved} if 0 <= {moved} < {extent} else {self.pick([0, last])})")
        forms.append(f"qd.min(abs({moved}), {last})")
        forms.append(f"{index.from_zero} // {-(-index.span // extent) + self.pick([0, 1])}")
        other, size = self.pick(self.scope.indices), self.pick([2, 3, 4, 8])
        digits = f"({index.from_zero} * {size * self.pick([1, 2, -1])} + {other.from_zero} + {self.pick([0, 1, -1])})"
        forms += [f"{digits} // {size} % {extent}", f"{digits} % {size} % {extent}"]
        return self.pick(forms + [f"qd.cast({moved}, qd.u8)"] * (extent >= 256))

    def _axes_of(self, store):
        """For some of the store's axes, the index that tells iterations apart there. None if it is too small."""
        axes, found = self.scope.loop.axes, {}
        for index in sorted(axes, key=lambda index: -index.span):
            free = [axis for axis, extent in enumerate(store.extents) if extent >= index.span and axis not in found]
            if not free:
                break
            found[min(free, key=store.extents.__getitem__)] = index
        else:
            return found
        flat = Index(axes[0].from_zero, 0, axes[0].span)
        for index in axes[1:]:
            flat = Index(f"({flat.text} * {index.span} + {index.from_zero})", 0, flat.span * index.span)
        return next(({axis: flat} for axis, extent in enumerate(store.extents) if extent >= flat.span), None)

    def _own_indices(self, store):
        return {axis: self._one_to_one(index, store.extents[axis]) for axis, index in self._axes_of(store).items()}

    def _one_to_one(self, index, extent):
        text = self.affine(index, extent)
        match self.pick(["affine", "affine", "rotated", "permuted"]) if "scatters" in self.features else "affine":
            case "rotated":
                factor = self.pick([n for n in (1, 3, 7) if math.gcd(n, extent) == 1])
                return f"(({text}) * {factor} + {self.pick([1, 5])}) % {extent}"
            case "permuted":
                return f"{self.allocate(I32, (extent,), 'permutation')}[{text}]"
        return text
