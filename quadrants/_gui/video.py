"""Animations: frames are kept as PNG files, from which FFmpeg makes an MP4 or a GIF."""

import os
import subprocess
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadrants._errors import QuadrantsRuntimeError
from quadrants._gui import arguments
from quadrants._gui.arguments import BadInput, Path
from quadrants._gui.extra import needed_for
from quadrants._gui.files import imwrite

_FRAME = "%06d.png"
# FFmpeg's filters for each format. Most players need an MP4's colours at half resolution, and so its sides even.
_FILTERS = {
    ".mp4": "pad=ceil(iw/2)*2:ceil(ih/2)*2,format=yuv420p",
    ".gif": "split[a][b];[a]palettegen=stats_mode=single[palette];[b][palette]paletteuse=new=1",
}


class PostProcessor(Protocol):
    """An object that changes each frame before `VideoManager` writes it."""

    def process(self, img: NDArray[Any], /) -> ArrayLike: ...


class VideoManager:
    """Writes frames to `output_dir`/frames, and makes videos of them in `output_dir`.

    A video has the size of its frames, unless `width` or `height` is given. `post_processor.process(image)` may change
    each frame. With `automatic_build`, the MP4 is made again after 4, 8, 16, ... frames, so a long run can be watched.
    """

    def __init__(
        self,
        output_dir: Path,
        video_filename: str | None = None,
        width: int | None = None,
        height: int | None = None,
        post_processor: PostProcessor | None = None,
        framerate: float = 24,
        automatic_build: bool = True,
    ) -> None:
        if not all(value is None or value > 0 for value in (width, height, framerate)):
            raise BadInput(f"width, height and framerate must be positive, not {width}, {height} and {framerate}.")
        self._directory, self._name = os.fspath(output_dir), os.path.splitext(video_filename or "video")[0]
        self._size, self._framerate = f"{width or -1}:{height or -1}", framerate
        self._post_processor, self._builds_early = post_processor, automatic_build
        self._count, self._shape = 0, (0, 0)
        os.makedirs(self.get_frame_directory(), exist_ok=True)

    def get_frame_directory(self) -> str:
        """Returns the folder of the frames, which are named 000000.png and so on."""
        return os.path.join(self._directory, "frames")

    def get_output_filename(self, suffix: str) -> str:
        """Returns the path of the video that has this suffix, ".mp4" or ".gif"."""
        return os.path.join(self._directory, self._name + suffix)

    def _frame_path(self, number: int) -> str:
        return os.path.join(self.get_frame_directory(), _FRAME % number)

    def write_frame(self, img: ArrayLike) -> None:
        """Adds an image, such as a field or `gui.get_image()`, as the next frame. All must have the same size."""
        image = arguments.image_of_bytes(self._post_processor.process(np.array(img)) if self._post_processor else img)
        if self._count and image.shape[:2] != self._shape:
            raise BadInput(f"This frame has the size {image.shape[:2]}, but the earlier ones have {self._shape}.")
        # Alpha is dropped, as on a screen. FFmpeg would also start its filters again if the channels changed.
        imwrite(image[..., [0, 1, 2] if image.shape[2] > 2 else [0, 0, 0]], self._frame_path(self._count))
        self._count, self._shape = self._count + 1, (image.shape[0], image.shape[1])
        if self._builds_early and self._count >= 4 and self._count.bit_count() == 1:
            self.make_video(gif=False)

    def write_frames(self, images: Iterable[ArrayLike]) -> None:
        """Adds each of the images as a frame."""
        for image in images:
            self.write_frame(image)

    def clean_frames(self) -> None:
        """Deletes the frames that this object has written. The next frame begins a new video."""
        while self._count:
            self._count -= 1
            os.remove(self._frame_path(self._count))

    def make_video(self, mp4: bool = True, gif: bool = True) -> None:
        """Encodes the frames so far as an MP4, a GIF or both."""
        if not self._count:
            raise QuadrantsRuntimeError("There are no frames to make a video of. Call write_frame first.")
        for suffix, is_wanted in ((".mp4", mp4), (".gif", gif)):
            if is_wanted:
                self._encode(suffix)

    def _encode(self, suffix: str) -> None:
        with needed_for("Making a video", "imageio-ffmpeg"):
            import imageio_ffmpeg

        # The folder may hold later frames from a longer run, which `trim` leaves out.
        filters = f"trim=end_frame={self._count},scale={self._size},{_FILTERS[suffix]}"
        path = os.path.abspath(self.get_output_filename(suffix))
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-y", "-loglevel", "error"]
        command += ["-framerate", str(self._framerate), "-i", _FRAME, "-filter_complex", filters, path]
        done = subprocess.run(command, cwd=self.get_frame_directory(), capture_output=True, text=True)
        if done.returncode:
            raise QuadrantsRuntimeError(f"FFmpeg could not make {path}. The frames are kept. It said:\n{done.stderr}")
