from .mirror import mirrored as mirrored
from .retina import Retina as Retina
