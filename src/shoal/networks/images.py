"""Which axes of an array are an image's height and width."""

from collections.abc import Iterator

from shoal.contracts import spaces
from shoal.contracts.types import Tree
from shoal.networks.architecture import Architecture
from shoal.support.errors import UsageError


def height_axis(net: Architecture, shape: tuple[int, ...]) -> int:
    """The width is the axis after it, and all others are channels."""
    if len(shape) == 2:
        return 0
    if net.image_axis is not None:
        if net.image_axis > len(shape) - 2:
            raise UsageError(f"image_axis={net.image_axis} leaves no height and width in an image of shape {shape}.")
        return net.image_axis
    if len(shape) > 3:  # Stacked frames.
        return max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
    first, (short, long) = shape[0], sorted(shape[1:])
    square = first != short == long > 4
    # A small grid of many planes, such as 4 x 9 x 26, is not a picture with four channels.
    picture = first < short >= (8 if first <= 4 else 32) and long / short < short / first
    return int(square or picture)


def notices(net: Architecture, observation: Tree) -> Iterator[str]:
    """The guesses that the `cnn` encoder makes."""
    for name, leaf in spaces.leaves(observation, "observation"):
        if net.encoder == "cnn" and net.image_axis is None and len(leaf.shape) > 2:
            axis = height_axis(net, leaf.shape)
            height, width = leaf.shape[axis : axis + 2]
            yield f"The cnn reads the {name} {leaf.shape} as {height} x {width}. net.image_axis picks other axes."
