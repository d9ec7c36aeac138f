"""Allocates arrays as the kernel comes to need them: in every kind of storage and layout, overlapping or not."""

import math

from tests.fuzz.generator.writer import Store

_FILLS = ("small", "edges", "edges", "runs", "random")
_LAYOUTS = ("packed", "packed", "packed", "strided", "reversed", "flipped", "padded", "fortran")
_MOST_CELLS, _REPEATS = 200_000, 130


def subscript(name, indices):
    return f"{name}[{', '.join(indices) or None}]"


def _mapped(name, change):
    return lambda indices: subscript(name, change(list(indices)))


def member_spellings(name, member):
    return [lambda indices: f"{subscript(name, indices)}.{member}", _mapped(f"{name}.{member}", list)]


def _along_last(name, template):
    return _mapped(name, lambda indices: [*indices[:-1], template.format(indices[-1])])


class Arrays:
    def extents(self):
        """Small ones, and ones that the indices in scope fit."""
        extents = []
        for _ in range(self.pick([1, 1, 1, 2, 2, 0, 3])):
            fitting = [self.extent_for(self.recent(self.scope.indices))] if self.scope.indices else []
            extent = self.pick([*fitting * 8, 1, 2, 3, 5, 8, 16, 64, 256, 300])
            extents.append(extent if math.prod(extents) * extent < _MOST_CELLS else 2)
        return tuple(extents)

    def extent_for(self, index):
        return index.span * self.pick([1, 1, 1, 1, 2, 3]) + self.pick([0, 0, 1, 2])

    def new_array(self, type, extents, roles=None, fill=None):
        """It may share its allocation with other stores, which then have roles of their own."""
        kinds = [self._whole] * 4 + [self._aliased] * 3 * ("aliases" in self.features and bool(extents))
        if fill is None:
            kinds += [self._columns, self._members] * ("neighbours" in self.features)
        stores = self.pick(kinds)(type, extents, fill or self.pick(_FILLS))
        stores[0].roles = roles
        self.arrays += stores
        return stores[0]

    def iterable_array(self, extents):
        """The name of one that has exactly these extents."""
        type = self.any_type()
        name = self.allocate(type, extents, self.pick(_FILLS))
        self.arrays.append(Store(type, extents, [_mapped(name, list)]))
        return name

    def allocate(self, type, extents, fill, kinds=None, **options):
        """Returns the array's name."""
        name, kind = self.name("a"), self.pick(kinds or self.storage)
        if kind == "numpy":
            options["layout"] = repr(self.pick(_LAYOUTS) if "strides" in self.features else "packed")
        elif kind == "field":
            options |= self._field_options(extents, bool(type.shape), may_nest="offset" not in options)
        self._define(name, kind, [type.dtype, extents, type.shape, fill], options)
        if kind != "field":
            self._pass(name, type, len(extents))
        return name

    def _field_options(self, extents, has_parts, may_nest=False):
        options = {}
        if len(extents) > 1 and self.one_in(3):
            options["order"] = repr("".join(self.shuffled("ijklm"[: len(extents)])))
        elif extents and all(extent % 2 == 0 for extent in extents) and may_nest and self.one_in(2):
            return {"block": 2}
        if has_parts and self.one_in(2):
            options["layout"] = "qd.Layout.SOA"
        return options

    def _define(self, name, kind, arguments, options):
        arguments = [*map(repr, [name, *arguments]), *(f"{key}={value}" for key, value in options.items())]
        self.header.append(f"{name} = data.{kind}({', '.join(arguments)})")

    def _pass(self, name, type, rank):
        self.parameters[name] = f"qd.types.ndarray({type}, {rank})", name

    def _whole(self, type, extents, fill):
        if extents and "field" in self.storage and self.one_in(5):
            offset = tuple(self.pick([-1, 3, -100]) for _ in extents)
            name = self.allocate(type, extents, fill, ["field"], offset=offset)
            shifted = _mapped(name, lambda indices: [f"int({index}) + {n}" for index, n in zip(indices, offset)])
            return [Store(type, extents, [shifted])]
        return [Store(type, extents, [_mapped(self.allocate(type, extents, fill), list)])]

    def _aliased(self, type, extents, fill):
        """Two arguments that are views of the same cells."""
        rank, shift = len(extents), self.pick([0, 0, 1, 5])
        name = self.allocate(type, (*extents[:-1], extents[-1] + shift), fill, ["numpy"])
        alias, last = self.name("a"), ":, " * (rank - 1)
        views = [(f"{name}[{last}{shift}:]", _mapped(alias, list), rank)]
        views.append((f"{name}[{last}::-1]", _along_last(alias, f"{extents[-1] - 1} - int({{}})"), rank))
        if rank == 2 and not shift:
            views.append((f"{name}.swapaxes(0, 1)", _mapped(alias, reversed), rank))
        if not shift:  # Every row of this one is the whole array.
            rows = _mapped(alias, lambda indices: [self.index(_REPEATS, 0), *indices])
            views.append((f"data.repeated({name}, {_REPEATS})", rows, rank + 1))
        view, spelling, rank = self.pick(views)
        self.header.append(f"{alias} = {view}")
        self._pass(alias, type, rank)
        return [Store(type, extents, [_along_last(name, f"int({{}}) + {shift}" if shift else "{}"), spelling])]

    def _columns(self, type, extents, fill):
        """Stores whose cells lie side by side in one array."""
        count = self.pick([2, 3])
        if extents and self.one_in(2):
            name = self.allocate(type, (*extents[:-1], count * extents[-1]), fill)
            template = self.pick(["{count} * int({{}}) + {k}", "int({{}}) + {k} * {extent}"])
            spellings = [_along_last(name, template.format(count=count, k=k, extent=extents[-1])) for k in range(count)]
        elif self.one_in(2):  # Like the time steps of a simulation.
            name, step = self.allocate(type, (count + 2, *extents), fill), self.bound(self.pick([0, 1, 2]))
            spellings = [_mapped(name, lambda indices, k=k: [f"{step} + {k}", *indices]) for k in range(count)]
        else:
            name = self.allocate(type, (*extents, count), fill)
            spellings = [_mapped(name, lambda indices, k=k: [*indices, str(k)]) for k in range(count)]
        return [Store(type, extents, [spelling]) for spelling in self.shuffled(spellings)]

    def _members(self, type, extents, fill):
        """The members of a field or an ndarray of structs, or of a record array."""
        name, types = self.name("a"), dict(zip(self.shuffled("pq"), [type, self.any_type()]))
        members = {member: tuple(types[member]) for member in "pq"}
        kind = self.pick(["field", "ndarray", "numpy", "numpy"])
        if kind == "numpy":
            layout = self.pick(_LAYOUTS) if "strides" in self.features else "packed"
            options = {"layout": repr(layout), "padding": self.pick([None, 0, 1, 2])}
            self._define(name, "records", [members, extents, fill], options)
        else:
            options = self._field_options(extents, True) if kind == "field" else {}
            self._define(name, "structs", [members, extents, fill, kind], options)
        if kind != "field":
            self._pass(name, self.pick([None, f"qd.types.struct(q={types['q']}, p={types['p']})"]), len(extents))
        return [Store(type, extents, member_spellings(name, member)) for member, type in types.items()]
