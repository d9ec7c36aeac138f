"""Reads and writes images and animations, and writes files of points, meshes and grids for 3-D viewers."""

import base64
import os
from typing import Any
from xml.sax.saxutils import quoteattr

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadrants._errors import also as _also
from quadrants._gui.files import imread, imresize, imwrite
from quadrants._gui.gui import imshow
from quadrants._gui.video import VideoManager
from quadrants._unsupported import stand_ins as _stand_ins

__all__ = ["PLYWriter", "VideoManager", "imread", "imresize", "imshow", "imwrite", "write_vtk"]
globals().update(_stand_ins("tools"))
# In Taichi this module is a package. With a `__path__`, an import of a submodule reaches `ImportRefuser`, which
# explains it.
__path__: list[str] = []

_PLY_TYPES = {
    "char": "i1", "uchar": "u1", "short": "<i2", "ushort": "<u2", "int": "<i4", "uint": "<u4", "float": "<f4",
    "double": "<f8",
}  # fmt: skip
_CORNERS = {"tri": 3, "quad": 4}
_BadInput = _also(ValueError, AssertionError)
_Channels = dict[str, tuple[str, NDArray[Any]]]
_Path = str | os.PathLike[str]


class PLYWriter:
    """Gathers the channels of vertices and faces, and writes them as PLY. `face_type` is "tri" or "quad"."""

    def __init__(
        self, num_vertices: int, num_faces: int = 0, face_type: str = "tri", comment: str = "created by PLYWriter"
    ) -> None:
        if num_vertices < 1 or num_faces < 0 or face_type not in _CORNERS:
            raise _BadInput('A PLYWriter needs at least one vertex, and a face_type of "tri" or "quad".')
        self.num_vertices, self.num_faces, self.face_type, self.comment = num_vertices, num_faces, face_type, comment
        self._vertices: _Channels = {}
        self._faces: _Channels = {}
        self._corners: NDArray[Any] | None = None

    def add_vertex_channel(self, key: str, data_type: str, data: ArrayLike) -> None:
        """Adds a property to each vertex. `data_type` is one of PLY's types, such as "float".

        If `data` has several values for each vertex, they become the properties `key_1`, `key_2` and so on.
        """
        self._vertices |= _channels(key, data_type, data, self.num_vertices)

    def add_face_channel(self, key: str, data_type: str, data: ArrayLike) -> None:
        """Adds a property to each face, as `add_vertex_channel` does to each vertex."""
        self._faces |= _channels(key, data_type, data, self.num_faces)

    def _add_floats(self, **channels: ArrayLike) -> None:
        for key, data in channels.items():
            self.add_vertex_channel(key, "float", data)

    def add_vertex_pos(self, x: ArrayLike, y: ArrayLike, z: ArrayLike) -> None:
        self._add_floats(x=x, y=y, z=z)

    def add_vertex_normal(self, nx: ArrayLike, ny: ArrayLike, nz: ArrayLike) -> None:
        self._add_floats(nx=nx, ny=ny, nz=nz)

    def add_vertex_vel(self, vx: ArrayLike, vy: ArrayLike, vz: ArrayLike) -> None:
        self._add_floats(vx=vx, vy=vy, vz=vz)

    def add_vertex_color(self, r: ArrayLike, g: ArrayLike, b: ArrayLike) -> None:
        self._add_floats(red=r, green=g, blue=b)

    def add_vertex_alpha(self, alpha: ArrayLike) -> None:
        self._add_floats(Alpha=alpha)

    def add_vertex_rgba(self, r: ArrayLike, g: ArrayLike, b: ArrayLike, a: ArrayLike) -> None:
        self._add_floats(red=r, green=g, blue=b, Alpha=a)

    def add_vertex_id(self) -> None:
        self.add_vertex_channel("id", "int", np.arange(self.num_vertices))

    def add_vertex_piece(self, piece: ArrayLike) -> None:
        self.add_vertex_channel("piece", "int", piece)

    def add_face_id(self) -> None:
        self.add_face_channel("id", "int", np.arange(self.num_faces))

    def add_face_piece(self, piece: ArrayLike) -> None:
        self.add_face_channel("piece", "int", piece)

    def add_faces(self, indices: ArrayLike) -> None:
        """Sets the faces. `indices` has the numbers of the vertices at the corners of each face."""
        corners, shape = np.asarray(indices, "<i4"), (self.num_faces, _CORNERS[self.face_type])
        if corners.size != shape[0] * shape[1] or ((corners < 0) | (corners >= self.num_vertices)).any():
            raise _BadInput(f"The faces need {shape[0]} times {shape[1]} indices, each below {self.num_vertices}.")
        self._corners = corners.reshape(shape)

    def sanity_check(self) -> None:
        """Raises `ValueError` if the vertices have no positions yet, or the faces have no corners."""
        if not self._vertices.keys() >= {"x", "y", "z"}:
            raise _BadInput("The vertices have no positions. Call add_vertex_pos first.")
        if self.num_faces and self._corners is None:
            raise _BadInput("The faces have no corners. Call add_faces first.")

    def export(self, path: _Path) -> None:
        """Writes binary PLY."""
        self._write(path, is_text=False)

    def export_ascii(self, path: _Path) -> None:
        self._write(path, is_text=True)

    def export_frame(self, series_num: int, path: _Path) -> None:
        """Writes one file of a series: frame 3 of "a.ply" is "a_000003.ply"."""
        self.export(_frame_path(series_num, path))

    def export_frame_ascii(self, series_num: int, path: _Path) -> None:
        self.export_ascii(_frame_path(series_num, path))

    def _write(self, path: _Path, is_text: bool) -> None:
        self.sanity_check()
        header = ["ply", f"format {'ascii' if is_text else 'binary_little_endian'} 1.0", f"comment {self.comment}"]
        header += [f"element vertex {self.num_vertices}", *_properties(self._vertices)]
        tables = [[values for _, values in self._vertices.values()]]
        if self.num_faces and self._corners is not None:
            header += [f"element face {self.num_faces}", "property list uchar int vertex_indices"]
            header += _properties(self._faces)
            counts = np.full(self.num_faces, self._corners.shape[1], np.uint8)
            tables.append([counts, *self._corners.T, *(values for _, values in self._faces.values())])
        with open(path, "wb") as file:
            file.write("\n".join([*header, "end_header\n"]).encode())
            for columns in tables:
                if is_text:
                    file.writelines(f"{' '.join(map(str, row))}\n".encode() for row in zip(*columns))
                else:
                    file.write(np.rec.fromarrays(columns).tobytes())


def _channels(key: str, data_type: str, data: ArrayLike, count: int) -> _Channels:
    """Splits `data` into a column for each of the values that one vertex or face has. There are `count` of those."""
    if data_type not in _PLY_TYPES:
        raise _BadInput(f"data_type must be one of {', '.join(_PLY_TYPES)}, not {data_type!r}.")
    values = np.array(data).astype(_PLY_TYPES[data_type])
    if not count or not values.size or values.size % count:
        raise _BadInput(f"The channel `{key}` needs the same number of values for each of {count}, not {values.size}.")
    columns = values.reshape(count, -1).T
    return {key if len(columns) == 1 else f"{key}_{n}": (data_type, column) for n, column in enumerate(columns, 1)}


def _properties(channels: _Channels) -> list[str]:
    return [f"property {data_type} {key}" for key, (data_type, _) in channels.items()]


def _frame_path(number: int, path: _Path) -> str:
    return f"{os.fspath(path).removesuffix('.ply')}_{number:06d}.ply"


def write_vtk(scalar_field: Any, filename: _Path) -> None:
    """Writes a 2-D or 3-D array of scalars as the cells of a rectilinear grid, to `filename` plus ".vtr"."""
    values, name = np.asarray(scalar_field), os.fspath(filename)
    if values.ndim not in (2, 3) or values.ndim != len(scalar_field.shape):
        raise ValueError(f"write_vtk needs 2 or 3 dimensions of scalars, but this has the shape {values.shape}.")
    shape = (*values.shape, 1)[:3]
    extent = " ".join(f"0 {cells}" for cells in shape)
    axes = "".join(_vtk_array(axis, np.arange(cells + 1.0)) for axis, cells in zip("xyz", shape))
    with open(f"{name}.vtr", "w", encoding="utf-8") as file:
        file.write(
            '<VTKFile type="RectilinearGrid" version="1.0" byte_order="LittleEndian" header_type="UInt64">\n'
            f'<RectilinearGrid WholeExtent="{extent}"><Piece Extent="{extent}">\n'
            f"<CellData>{_vtk_array(os.path.basename(name), values)}</CellData>\n"
            f"<Coordinates>{axes}</Coordinates>\n</Piece></RectilinearGrid></VTKFile>\n"
        )


def _vtk_array(name: str, values: NDArray[Any]) -> str:
    """Returns a VTK `DataArray` element, in which the bytes follow their count and the first axis varies fastest."""
    data = values.astype("<f8").tobytes("F")
    text = base64.b64encode(len(data).to_bytes(8, "little") + data).decode()
    return f'<DataArray type="Float64" Name={quoteattr(name)} format="binary">{text}</DataArray>'
