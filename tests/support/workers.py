"""A way into the moment at which a file is handed to one of Pillow's workers."""

from warmpix.decoder.pillow.worker import Worker


def before_each_decode(monkeypatch, hook):
    """`hook` is called with the worker and the file, on the thread that waits for the worker."""
    decode = Worker.decode

    def hooked(worker, data, *rest):
        hook(worker, data)
        return decode(worker, data, *rest)

    monkeypatch.setattr(Worker, "decode", hooked)
