"""Images and videos, read back by Pillow and FFmpeg."""

import os
import types

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import quadrants as qd
from quadrants.tools import VideoManager, imread, imresize, imwrite

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (2, "LA"), (3, "RGB"), (4, "RGBA")])
def test_x_runs_right_and_y_runs_up(channels, mode, tmp_path):
    image = noise(5, 3, channels)
    imwrite(image, tmp_path / "a.PNG")
    with Image.open("a.PNG") as file:
        assert (file.size, file.mode) == ((5, 3), mode)
        assert all((file.getpixel((x, 2 - y)) == image[x, y]).all() for x, y in np.ndindex(5, 3))
    assert np.array_equal(imread("a.PNG"), image)


def test_other_formats():
    imwrite(noise(5, 3, 3), "a.bmp")
    assert np.array_equal(imread("a.bmp"), noise(5, 3, 3))
    imwrite(np.full((8, 8, 4), [1, 0.5, 0, 1]), "a.jpg")
    np.testing.assert_allclose(imread("a.jpg"), np.full((8, 8, 3), [255, 127, 0]), atol=2)


def test_reading_palettes_deep_levels_and_chosen_channels():
    Image.new("RGB", (2, 1), (0, 255, 0)).convert("P").save("palette.png")
    Image.fromarray(np.array([[0x1234, 0xFFFF]], np.uint16)).save("deep.png")
    assert imread("deep.png").ravel().tolist() == [0x12, 0xFF]
    found = [imread("palette.png", channels)[0, 0].tolist() for channels in (0, 1, 4)]
    assert found == [[0, 255, 0], [round(0.587 * 255)], [0, 255, 0, 255]]


@pytest.mark.backends("cpu")
def test_resizing_takes_the_pixel_under_each_corner(backend):
    field, values = qd.field(qd.i32, (5, 3)), np.arange(15, dtype=np.int32).reshape(5, 3)
    field.from_numpy(values)
    assert imresize(field, 3, 7).tolist() == [[values[x * 5 // 3, y * 3 // 7] for y in range(7)] for x in range(3)]
    assert np.array_equal(imresize(noise(2, 2, 3), 4), noise(2, 2, 3).repeat(2, 0).repeat(2, 1))


def test_a_mistake_spares_the_file_that_is_there(tmp_path):
    for name, image, message in [("a.txt", noise(2, 2), "suffix of an image"), ("a.png", noise(4), "has the shape")]:
        (tmp_path / name).write_text("mine")
        with pytest.raises(ValueError, match=message):
            imwrite(image, name)
        assert (tmp_path / name).read_text() == "mine"
    with pytest.raises(FileNotFoundError):
        imread("absent.png")
    with pytest.raises(ValueError, match="from 0 to 4"):
        imread("a.png", 5)
    with pytest.raises(ValueError, match="image of 0 by 0"):
        imresize(noise(2, 2), 0)


def frame(colour, size=(33, 17)):
    """Only its upper half has the colour."""
    image = np.zeros((*size, 3), np.uint8)
    image[:, size[1] // 2 :] = colour
    return image


def read_mp4(path):
    facts, *frames = imageio_ffmpeg.read_frames(path)
    return facts, np.array([np.frombuffer(each, np.uint8).reshape(*facts["size"][::-1], 3) for each in frames])


def test_a_video_has_the_frames_of_this_run_alone():
    VideoManager("100% out", automatic_build=False).write_frames([frame(99)] * 6)
    video = VideoManager("100% out", "film.gif", framerate=10, automatic_build=False)
    video.write_frames(map(frame, COLOURS[:3]))
    video.write_frame(frame(255)[..., 0] / 255)
    video.make_video()
    assert sorted(os.listdir("100% out")) == ["film.gif", "film.mp4", "frames"]

    facts, frames = read_mp4(video.get_output_filename(".mp4"))
    assert (facts["fps"], facts["size"]) == (10, (34, 18))
    np.testing.assert_allclose(frames[:, 2, 5], COLOURS, atol=12)
    assert frames[:, 14].max() < 12
    with Image.open(video.get_output_filename(".gif")) as gif:
        assert (gif.size, gif.info["duration"], gif.info["loop"]) == ((33, 17), 100, 0)
        assert [each.convert("RGB").getpixel((5, 2)) for each in ImageSequence.Iterator(gif)] == COLOURS

    video.clean_frames()
    assert sorted(os.listdir(video.get_frame_directory())) == ["000004.png", "000005.png"]


def test_early_builds_scaling_and_a_post_processor():
    video = VideoManager("out", width=16, post_processor=types.SimpleNamespace(process=lambda image: 255 - image))
    video.write_frames([frame(255, (32, 24))] * 3)
    assert os.listdir("out") == ["frames"]
    video.write_frames([frame(255, (32, 24))] * 2)
    _, frames = read_mp4("out/video.mp4")
    assert frames.shape == (4, 12, 16, 3) and frames[:, 1].max() < 12 and frames[:, 10].min() > 243


def test_mistakes_in_a_video():
    video = VideoManager("out")
    with pytest.raises(RuntimeError, match="no frames"):
        video.make_video()
    video.write_frame(frame(0))
    with pytest.raises(ValueError, match=r"size \(4, 4\), but the earlier ones have \(33, 17\)"):
        video.write_frame(frame(0, (4, 4)))
    os.mkdir("out/video.mp4")
    with pytest.raises(RuntimeError, match=r"FFmpeg could not make .*video\.mp4"):
        video.make_video()
    with pytest.raises(ValueError, match="must be positive"):
        VideoManager("out", framerate=0)
