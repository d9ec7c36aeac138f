"""The compiler behind `quadrants`, which takes IR and gives target code. Nothing here is a stable interface.

A good order of reading is `ir` (the data), `target` (passes and rules), `module` (a kernel's way through the passes),
and then `passes`, `analysis` and one of the targets `cpu`, `cuda` and `spirv`.
"""
