"""A larval zebrafish and its world, after Asaph Zylbertal's Simfish2.0. Its tasks are `zebrafish/NAME`.

It imports only shoal's public names, so a copy of this folder is an environment of your own: `COPY.tasks:make`.

Lengths are in millimetres and times in seconds. Settings give angles in degrees, and states and infos in radians,
anticlockwise. The origin is the arena's centre.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
