"""Nodes: Pillow's C images, as the calls that would make them."""

import io
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageMode, JpegImagePlugin, PngImagePlugin

from warmpix.frontends.recorder.pictures import Picture
from warmpix.frontends.recorder.scope import Session, on_host

C_MODULE: Any = vars(Image)["core"]
# The modes that are recorded as they are, with their channels.
CHANNELS = {"L": 1, "P": 1, "LA": 2, "RGB": 3, "RGBA": 4}


class Node:
    """An image that never changes. `size` is Pillow's: width and height.

    `make` is a function of the arguments, or names a method of the first. Nodes among them stand
    for their pixels. `palette` lists the calls that gave a P image its palette.
    """

    __slots__ = ("_arguments", "_make", "_pixels", "depth", "mode", "palette", "picture", "size")

    def __init__(
        self, mode: str, picture: Picture, make: str | Callable[..., Any], *arguments: Any
    ) -> None:
        self.mode, self.size, self.picture = mode, picture.size[::-1], picture
        self._make, self._arguments, self._pixels = make, arguments, None
        self.depth = 0  # of the calls that lead to it
        self.palette: tuple[tuple[Any, ...], ...] = ()
        for argument in arguments:
            if type(argument) is Node:
                self.depth = max(self.depth, argument.depth + 1)
                self.palette = self.palette or argument.palette

    def pixels(self, cause: str = "") -> Any:
        """Has Pillow make the C image, once. Nobody may change it."""
        with on_host(cause):
            if self._pixels is None:
                given = [one.pixels() if type(one) is Node else one for one in self._arguments]
                make = self._make
                self._pixels = (
                    make(*given) if callable(make) else getattr(given[0], make)(*given[1:])
                )
                self._arguments = ()
            return self._pixels

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles what `pixels` needs."""
        if self._pixels is None:
            return _for_host, (self._make, self._arguments)
        return _for_host, (of_bytes, (self.mode, self.size, bytes_of(self._pixels), self.palette))


def _for_host(make: Any, arguments: tuple[Any, ...]) -> Node:
    node = object.__new__(Node)
    node._make, node._arguments, node._pixels = make, arguments, None
    return node


def image_of(core: Any) -> Image.Image:
    return Image.Image()._new(core)


def bytes_of(core: Any) -> bytes:
    return image_of(core).tobytes()


def of_bytes(mode: str, size: Any, data: Any, palette: Any = ()) -> Any:
    core = Image.frombytes(mode, size, data).im
    for name, *arguments in palette if mode == "P" else ():
        getattr(core, name)(*arguments)
    return core


def snapshot(core: Any) -> Node:
    """Copies a real C image, whose mode must be recorded."""
    with on_host():
        data, (width, height), mode = bytes_of(core), core.size, core.mode
    channels = len(ImageMode.getmode(mode).bands)
    picture = Picture("pixels", data, (height, width), channels)
    return Node(mode, picture, of_bytes, mode, core.size, data)


def changed(core: Any, name: str, *arguments: Any) -> Any:
    """Calls a method that writes in place, on a copy."""
    getattr(core := core.copy(), name)(*arguments)
    return core


def of_module(name: str, *arguments: Any) -> Any:
    return getattr(C_MODULE, name)(*arguments)


class Counted:
    """Stands among a file's arguments for the session that loaded it. It pickles as None."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def decoded(data: Any, counted: Counted | None = None) -> Any:
    """Decodes a JPEG or PNG file whose size Pillow has allowed."""
    if counted:
        counted.session.note_host_decode()
    kind = JpegImagePlugin.JpegImageFile if data[0] == 0xFF else PngImagePlugin.PngImageFile
    (image := kind(io.BytesIO(data))).load()
    return image.im
