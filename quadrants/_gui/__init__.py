"""Pictures: `qd.GUI`, and the image and video functions of `qd.tools`.

The calls in `drawing` put shapes on a `canvas`, by the kernels in `raster`. `gui` gives each frame to a `screen`, which
is a `window` or a `notebook`, and takes `events` from it. A library of the extra `gui` is imported when it is needed.
"""
