"""Pictures: `qd.GUI`, and the image and video functions of `qd.tools`.

The methods in `drawing` put shapes on a `canvas`, by launching the kernels in `raster`. `gui` hands each finished frame
to a `screen`, which is a `window` or a `notebook`, and reads `events` from it. The third-party libraries belong to the
optional extra `gui`, so each is imported only when it is needed.
"""
