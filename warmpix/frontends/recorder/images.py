"""Lazy images. They are Pillow's own objects, with a Core in place of the C image.

So Pillow's Python keeps its rules for modes and arguments. Only those of its methods that are known
to be content with a Core are given one. Any other code that asks for `im` gets real pixels.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from PIL import Image, ImageEnhance, ImageFile, ImageOps, JpegImagePlugin, PngImagePlugin

from warmpix.frontends.recorder import verbs
from warmpix.frontends.recorder.nodes import (
    C_MODULE,
    CHANNELS,
    Counted,
    Node,
    decoded,
    image_of,
    snapshot,
)
from warmpix.frontends.recorder.pictures import Picture, fits
from warmpix.frontends.recorder.scope import Session, caller, on_host, replace, replaces, thread
from warmpix.frontends.recorder.soundness import end_of_png_data, is_sound_jpeg
from warmpix.ops import colour

DEEPEST = 100  # calls that lead to an image
_LONGEST_JPEG_SIDE = 65500
_BAD_ARGUMENTS = (TypeError, ValueError, KeyError, OverflowError, AttributeError)


class Core:
    """Has either a node, or from when its pixels were needed, a real C image that it stands for."""

    __slots__ = ("node", "real")

    def __init__(self, node: Any, real: Any = None) -> None:
        self.node, self.real = node, real

    def realised(self, cause: str = "") -> Any:
        if node := self.node:
            self.real, self.node = node.pixels(cause).copy(), None
        return self.real

    @property
    def mode(self) -> str:
        return (self.node or self.real).mode  # type: ignore[no-any-return]

    @property
    def size(self) -> tuple[int, int]:
        return (self.node or self.real).size  # type: ignore[no-any-return]

    @property
    def bands(self) -> int:
        return self.node.picture.channels if self.node else self.real.bands  # type: ignore[no-any-return]

    @property
    def readonly(self) -> int:
        return 0 if self.node else self.real.readonly

    def pixel_access(self, read_only: int) -> Any:
        return _PixelAccess(self, read_only) if self.node else self.real.pixel_access(read_only)

    def setmode(self, mode: str) -> None:
        """Adds an alpha, for Pillow 12 and earlier. They convert what this refuses."""
        if self.node:
            raise ValueError
        self.real.setmode(mode)

    def split(self) -> Any:
        return tuple(map(self.getband, range(self.bands)))

    def __getattr__(self, name: str) -> Any:
        if (node := self.node) and name in ("getpalette", "getpalettemode"):
            return getattr(
                verbs.all_levels(node.palette) if node.mode == "P" else _NO_PALETTE, name
            )
        if callable(found := getattr(self.realised(), name)):
            return lambda *given: found(*map(_real, given))
        return found


class _PixelAccess:
    """What `load` returns. Most callers drop it."""

    def __init__(self, core: Core, read_only: int) -> None:
        self._core, self._read_only = core, read_only

    @functools.cached_property
    def _real(self) -> Any:
        return self._core.realised("PixelAccess").pixel_access(self._read_only)

    def __getitem__(self, place: Any) -> Any:
        return self._real[place]

    def __setitem__(self, place: Any, value: Any) -> None:
        self._real[place] = value


def _real(value: Any) -> Any:
    return value.realised() if type(value) is Core else value


def _is_lazy_picture(value: Any) -> bool:
    return type(value) is Core and value.node is not None and value.node.picture.op != "colour"


def _recorded(verb: Callable[..., Node | None], arguments: tuple[Any, ...]) -> Node | None:
    """Tries a verb. Real images among its arguments are copied, if a lazy picture is there too."""
    given = []
    for one in arguments:
        if type(one) is Core and one.node:
            one = one.node
        elif type(one) is Core or type(one) is REAL_CORE:
            one = _real(one)
            if not any(map(_is_lazy_picture, arguments)) or one.mode not in CHANNELS.keys() - {"P"}:
                return None
            if not fits(*one.size):
                return None
            one = snapshot(one)
        given.append(one)
    try:
        node = verb(*given)
    except _BAD_ARGUMENTS:
        return None
    return node if node and node.depth < DEEPEST else None


def _method(name: str, verb: Callable[..., Node | None], writes: bool) -> Callable[..., Any]:
    def call(core: Core, *arguments: Any) -> Any:
        reads_itself = writes and arguments and arguments[0] is core  # Pillow 11 then smears
        if reads_itself or not (node := core.node and _recorded(verb, (core, *arguments))):
            return getattr(core.realised(), name)(*map(_real, arguments))
        if not writes:
            return Core(node)
        core.node = node
        return None

    return call


_NO_PALETTE = C_MODULE.new("L", (0, 0))
REAL_CORE = type(_NO_PALETTE)
for _verbs in (verbs.MAKING, verbs.WRITING):
    for _name, _verb in _verbs.items():
        if hasattr(REAL_CORE, _name):
            setattr(Core, _name, _method(_name, _verb, _verbs is verbs.WRITING))


def _codes(*functions: Any) -> Iterator[tuple[int, CodeType]]:
    """Lists their code and what is nested in it, by id: code is hashed anew at each look-up."""
    for function in functions:
        code = getattr(function, "__code__", function)
        yield id(code), code
        yield from _codes(*[inner for inner in code.co_consts if isinstance(inner, CodeType)])


def _methods(names: str) -> list[Any]:
    return [getattr(Image.Image, name) for name in names.split()]


# These give one image's C image to another's, so both must be Cores.
_JOINING = dict(_codes(*_methods("paste putalpha _Image__transformer")))
_KNOWN = _JOINING | dict(
    _codes(
        *_methods("load copy _copy convert crop resize reduce thumbnail transpose point filter"),
        *_methods("split getchannel getpalette putpalette"),
        *(Image.blend, Image.merge, ImageOps.exif_transpose),
    )
)
_PILLOWS_IM: Any = Image.Image.im


def _get_im(image: Any) -> Any:
    core = image._im
    if type(core) is Core:
        if core.node and thread.session and id(sys._getframe(1).f_code) in _KNOWN:
            return core
        realise(image)
    core = _PILLOWS_IM.fget(image)
    is_joining = thread.session and id(sys._getframe(1).f_code) in _JOINING
    return Core(None, core) if is_joining else core


def _set_im(image: Any, core: Any) -> None:
    image._im = core
    if type(core) is Core and thread.session:
        thread.lazy_images.append(weakref.ref(image))


_IM = property(_get_im, _set_im)
replace(Image.Image, "im", lambda real: _IM)
_set_class = vars(object)["__class__"].__set__


def realise(image: Any, cause: str = "") -> Any:
    """Makes an image an ordinary one, and returns it."""
    if type(image._im) is Core:
        image._im = image._im.realised(cause)
    _set_class(image, image.__class__)
    return image


@functools.cache
def _kept_class(kind: type) -> type:
    members = {
        "im": _IM,
        "__class__": property(lambda image: kind),
        "__module__": kind.__module__,
        "__reduce_ex__": lambda image, protocol: realise(image, "pickle").__reduce_ex__(protocol),
    }
    return type(kind)(kind.__name__, (kind,), members)


def guard_survivors(session: Session) -> None:
    """Has the lazy images that outlive a scope guard their `im`, as Pillow's class did in it."""
    references, thread.lazy_images = thread.lazy_images, []
    for reference in references:
        if (image := reference()) is not None and type(image._im) is Core:
            _set_class(image, _kept_class(image.__class__))


def node_of(image: Any) -> Node | None:
    """Loads an image, and gives its node if it is lazy and in a mode that is recorded as it is."""
    image.load()
    node = image._im.node if type(image._im) is Core else None
    return node if node and node.mode in CHANNELS else None


def _sound_file(image: Any) -> bytes | None:
    """Reads a file that the engine will decode as Pillow would, and leaves it as `load` does."""
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile) and image.tile[0][2] == 0
    is_png = type(image) is PngImagePlugin.PngImageFile and not image.is_animated
    if not (is_jpeg or is_png) or image._im is not None or image.fp is None or image.decoderconfig:
        return None
    if image.mode not in CHANNELS or not fits(*image.size) or max(image.size) > _LONGEST_JPEG_SIDE:
        return None
    image.fp.seek(0)
    data: bytes = bytes(image.fp.read())
    if is_jpeg:
        is_as_stored = image.tile[0][3] == (image.mode, "") and len(image.mode) == image.layers
        return data if is_as_stored and is_sound_jpeg(data, image.mode) else None
    if image.default_image or (end := end_of_png_data(data)) is None:
        return None
    image.fp.seek(end)
    image._PngImageFile__idat = 0  # so that it reads the chunks after the pixels
    image.load_end()
    return data


@replaces(ImageFile.ImageFile, "load")
def _load(real: Any, image: Any) -> Any:
    if not image.tile:
        return real(image)
    session: Any = thread.session
    session.counts.images += 1
    if session.refusal:
        session.counts.reasons[session.refusal] += 1
        return real(image)
    session.has_images = True
    if (data := _sound_file(image)) is None:
        with on_host(f"decoding {'a doubtful or unusual ' * _is_usual(image)}{image.format}"):
            session.note_host_decode()
        return real(image)
    picture = Picture("file", data, image.size[::-1], CHANNELS[image.mode])
    image.im = Core(Node(image.mode, picture, decoded, data, Counted(session)))
    image.tile, image.readonly = [], 0
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None
    return Image.Image.load(image)


def _is_usual(image: Any) -> bool:
    return image.format in ("JPEG", "MPO", "PNG")


@replaces(C_MODULE, "new", "fill")
def _new(real: Any, *arguments: Any) -> Any:
    is_wanted = thread.session and not thread.session.refusal and caller().f_code is _NEW
    node = is_wanted and _recorded(verbs.new, arguments)
    return Core(node) if node else real(*arguments)


_NEW = Image.new.__code__


@replaces(C_MODULE, "blend", "merge")
def _joined(real: Any, *arguments: Any) -> Any:
    is_lazy = any(type(one) is Core for one in arguments)
    node = is_lazy and _recorded(getattr(verbs, real.__name__), arguments)
    return Core(node) if node else real(*map(_real, arguments))


# These read a histogram, so they are recorded as wholes.


def _by_image_ops(core: Any, name: str) -> Any:
    return getattr(ImageOps, name)(image_of(core)).im


@replaces(ImageOps, "autocontrast", "equalize")
def _levelled(real: Any, image: Any, *more: Any, **named: Any) -> Any:
    has_options = any(one not in (None, 0) for one in (*more, *named.values()))
    has_options |= named.get("ignore", (*more, None, None)[1]) is not None
    node = None if has_options or image.mode not in ("L", "RGB") else node_of(image)
    if node is None:
        return real(image, *more, **named)
    picture = node.picture.then(getattr(colour, real.__name__))
    return image._new(Core(Node(node.mode, picture, _by_image_ops, node, real.__name__)))


def _mean_grey(core: Any) -> Any:
    return ImageEnhance.Contrast(image_of(core)).degenerate.im


@replaces(ImageEnhance.Contrast, "__init__")
def _begin_contrast(real: Any, enhancer: Any, image: Any) -> None:
    if image.mode == "P" or (node := node_of(image)) is None:
        real(enhancer, image)
        return
    grey = Node(node.mode, node.picture.then(colour.contrast, 0), _mean_grey, node)
    enhancer.image, enhancer.degenerate = image, image_of(Core(grey))
