"""Programs on sparse fields. Each function gives what advances a frame, and a field of the state."""

import numpy as np

import quadrants as qd


def points(values):
    made = qd.Vector.field(values.shape[1], qd.f32, len(values))
    made.from_numpy(values.astype(np.float32))
    return made


def clumps(rng, count, rank, spread):
    """Points around eight centres in the unit box, those of one centre after each other."""
    return rng.uniform(0.25, 0.75, (8, rank)).repeat(count // 8, 0) + rng.uniform(-spread, spread, (count, rank))


def transfer(rng):
    """Particles give their momentum to a 3-D grid under two levels of pointers, and take their velocities back."""
    size = 256
    x, v = points(clumps(rng, 1 << 16, 3, 0.05)), points(rng.normal(size=(1 << 16, 3)))
    momentum, mass = qd.Vector.field(3, qd.f32), qd.field(qd.f32)
    grid = qd.root.pointer(qd.ijk, 8)
    grid.pointer(qd.ijk, size // 32).dense(qd.ijk, 4).place(momentum, mass)

    @qd.func
    def stencil(p):
        base = qd.cast(x[p] * size - 0.5, qd.i32)
        f = x[p] * size - base
        return base, qd.Matrix.rows([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])

    @qd.kernel
    def step():
        for p in x:
            base, w = stencil(p)
            for i, j, k in qd.static(qd.ndrange(3, 3, 3)):
                momentum[base + qd.Vector([i, j, k])] += w[i, 0] * w[j, 1] * w[k, 2] * v[p]
                mass[base + qd.Vector([i, j, k])] += w[i, 0] * w[j, 1] * w[k, 2]
        for node in qd.grouped(mass):
            if mass[node] > 0:
                momentum[node] /= mass[node]
        for p in x:
            base, w = stencil(p)
            total = qd.Vector.zero(qd.f32, 3)
            for i, j, k in qd.static(qd.ndrange(3, 3, 3)):
                total += w[i, 0] * w[j, 1] * w[k, 2] * momentum[base + qd.Vector([i, j, k])]
            v[p] = total

    return lambda: (grid.deactivate_all(), step()), v


def relax(rng):
    """Red-black sweeps and a restriction, as in multigrid, in a ball of blocks of 4^3. Each field has its own tree."""
    size = 128
    right, guess, coarse = (qd.field(qd.f32) for _ in range(3))
    for field, blocks in ((right, size // 4), (guess, size // 4), (coarse, size // 8)):
        qd.root.pointer(qd.ijk, blocks).dense(qd.ijk, 4).place(field)

    @qd.kernel
    def start():
        for cell in qd.grouped(qd.ndrange(size, size, size)):
            if (cell - size / 2).norm() < 0.4 * size:
                right[cell] = qd.sin(0.1 * cell.sum())

    @qd.func
    def around(i, j, k):
        sides = guess[i - 1, j, k] + guess[i + 1, j, k] + guess[i, j - 1, k] + guess[i, j + 1, k]
        return sides + guess[i, j, k - 1] + guess[i, j, k + 1]

    @qd.kernel
    def cycle():
        for colour in qd.static(range(2)):
            for i, j, k in right:
                if (i + j + k) % 2 == colour:
                    guess[i, j, k] = (right[i, j, k] + around(i, j, k)) / 6
        for i, j, k in right:
            coarse[i // 2, j // 2, k // 2] += right[i, j, k] + around(i, j, k) - 6 * guess[i, j, k]
        for cell in qd.grouped(right):
            guess[cell] -= 1e-3 * coarse[cell // 2]

    start()
    return cycle, guess


def life(rng):
    """The game of life on bitmasked cells below pointers. Each generation activates the neighbours of its cells."""
    size = 2048
    alive, neighbours = qd.field(qd.i32), qd.field(qd.i32)
    trees = [qd.root.pointer(qd.ij, size // 16) for _ in range(2)]
    for tree, field in zip(trees, (alive, neighbours)):
        tree.bitmasked(qd.ij, 16).place(field)
    seeds, cells = points(clumps(rng, 1 << 17, 2, 0.05)), alive.parent()

    @qd.kernel
    def start():
        for p in seeds:
            alive[qd.cast(seeds[p] * size, qd.i32)] = 1

    @qd.kernel
    def generation():
        for i, j in alive:
            for a, b in qd.static(qd.ndrange((-1, 2), (-1, 2))):
                neighbours[i + a, j + b] += 1
        for i, j in neighbours:
            if neighbours[i, j] == 3 or (neighbours[i, j] == 4 and alive[i, j]):
                alive[i, j] = 1
            elif alive[i, j]:
                qd.deactivate(cells, [i, j])

    start()
    return lambda: (trees[1].deactivate_all(), generation()), alive


def contacts(rng):
    """Points join the lists of their cells, and each then counts the close ones in nine lists."""
    size = 256
    x = points(rng.uniform(0.01, 0.99, (1 << 18, 2)))
    members, close = qd.field(qd.i32), qd.field(qd.i32, x.shape)
    lists = qd.root.dense(qd.ij, size).dynamic(qd.k, 256, chunk_size=16)
    lists.place(members)

    @qd.kernel
    def search():
        for p in x:
            cell = qd.cast(x[p] * size, qd.i32)
            qd.append(lists, cell, p)
        for p in x:
            cell, count = qd.cast(x[p] * size, qd.i32), 0
            for i, j in qd.ndrange((cell.x - 1, cell.x + 2), (cell.y - 1, cell.y + 2)):
                for k in range(members[i, j].length()):
                    count += abs(x[members[i, j, k]] - x[p]).max() < 1 / size
            close[p] = count

    return lambda: (lists.deactivate_all(), search()), close


def front(rng):
    """A disc moves across a 2-D grid. Dense loops activate the blocks under it and draw them. Cold ones are freed."""
    size = 2048
    heat, picture, time = qd.field(qd.f32), qd.field(qd.f32, (size, size)), qd.field(qd.f32, ())
    blocks = qd.root.pointer(qd.ij, size // 16)
    blocks.dense(qd.ij, 16).place(heat)

    @qd.kernel
    def step():
        time[None] += 0.1
        centre = qd.cast(size * (0.5 + 0.2 * qd.Vector([qd.cos(time[None]), qd.sin(time[None])])), qd.i32)
        for i, j in qd.ndrange((-300, 300), (-300, 300)):
            if i * i + j * j < 300**2:
                heat[centre.x + i, centre.y + j] += 1
        for i, j in heat:
            heat[i, j] *= 0.5
        for i, j in blocks:
            hottest = 0.0
            for a, b in qd.ndrange(16, 16):
                hottest = max(hottest, heat[16 * i + a, 16 * j + b])
            if hottest < 0.05:
                qd.deactivate(blocks, [i, j])
        for i, j in picture:
            picture[i, j] = heat[i, j]

    return step, picture


def queue(rng):
    """A filter appends vectors to one long list, over which a second loop then runs."""
    x, kept, total = points(rng.random((1 << 20, 3))), qd.Vector.field(3, qd.f32), qd.Vector.field(3, qd.f32, ())
    node = qd.root.dynamic(qd.i, 1 << 20, chunk_size=1024)
    node.place(kept)

    @qd.kernel
    def select():
        total[None] = 0
        for p in x:
            if x[p].norm() < 0.9:
                qd.append(node, [], x[p])
        for k in kept:
            total[None] += kept[k]

    return lambda: (node.deactivate_all(), select()), total


PROGRAMS = (transfer, relax, life, contacts, front, queue)
