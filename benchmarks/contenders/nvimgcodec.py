"""nvImageCodec, with one decoder and with several."""

from concurrent.futures import ThreadPoolExecutor

import cupy
from nvidia import nvimgcodec

from benchmarks.common import median_seconds

_FASTEST = ":fancy_upsampling=0"  # its default is closer to Pillow, and slower


def _decode(decoder, files):
    decoded = decoder.decode(files, params=nvimgcodec.DecodeParams(apply_exif_orientation=False))
    cupy.cuda.runtime.deviceSynchronize()
    return decoded


def measure(images):
    files, decoders = images.fresh(), [nvimgcodec.Decoder(options=_FASTEST) for _ in range(3)]
    with ThreadPoolExecutor(len(decoders)) as threads:
        for count in (1, len(decoders)):
            seconds = median_seconds(
                lambda n=count: list(threads.map(_decode, decoders, [files] * n)), least=3
            )
            yield "cold", f"{count} decoders", count * images.batch / seconds
    for work, decoder in (("pixels", decoders[0]), ("pixels by default", nvimgcodec.Decoder())):
        yield work, "", (cupy.asarray(image).get() for image in _decode(decoder, images.files))
