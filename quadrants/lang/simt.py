"""Another path to `quadrants.simt` and its modules."""

import sys as _sys

from quadrants.simt import block, grid, subgroup, warp

__all__ = ["block", "grid", "subgroup", "warp"]

_sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})
# Upstream keeps parts of `subgroup` in these two modules.
_sys.modules.update({f"{__name__}.{name}": subgroup for name in ("reductions", "sorting")})
