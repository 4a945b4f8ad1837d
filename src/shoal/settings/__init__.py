"""Settings, which flow one way: from text, to a validated `Config`, to the plain arguments of parts."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
