"""pynvjpeg, which decodes one image at a time to host memory."""

from nvjpeg import NvJpeg

from benchmarks.common import median_seconds

_DECODER = NvJpeg()


def measure(images):
    files = images.files
    seconds = median_seconds(
        lambda: [_DECODER.decode(data).shape for data in files], warm_up=1, least=2
    )
    yield "cold", "", len(files) / seconds
    yield "pixels", "", (_DECODER.decode(data)[..., ::-1] for data in files)
