"""Train agents by gradient, by evolution or by both, and record what their networks did.

The public names are those of `shoal`, `shoal.algorithms`, `shoal.networks`, `shoal.ops`, `shoal.settings` and
`shoal.zebrafish`. Each package lists its own in `__init__.pyi`, and imports one when it is first used, so that
`import shoal` is instant.
"""

import sys

import lazy_loader

if sys.platform == "win32":
    raise ImportError("shoal needs the signals and resource limits of Linux or macOS. On Windows, run it inside WSL.")

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
