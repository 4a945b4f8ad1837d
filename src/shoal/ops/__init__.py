"""The parts that learning rules are made of, as pure functions of plain arguments."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
