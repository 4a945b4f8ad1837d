"""The built-in learning rules. Each file uses only public names, so a copy of it works anywhere."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
