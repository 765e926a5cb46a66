"""What the mirror's tests share."""

import functools

import torch

from dt_ckpt import Checkpointer
from dt_ckpt._mirror.protocol import Mirror
from dt_ckpt._mirror.stores import FolderStore, FsspecStore, open_store

OPERATIONS = ("names", "read", "create", "upload", "download", "delete")


def before_each_operation(set_attribute, hook):
    """`hook(name, *args)` may raise, block or kill."""

    def wrap(name, method):
        @functools.wraps(method)
        def wrapper(self, *args):
            hook(name, *args)
            return method(self, *args)

        return wrapper

    for kind in (FolderStore, FsspecStore):
        for name in OPERATIONS:
            set_attribute(kind, name, wrap(name, getattr(kind, name)))


class Job:
    def __init__(self, folder, mirror, **options):
        self.tensor = torch.zeros(2000)
        self.ckpt = Checkpointer(folder, {"model": {"w": self.tensor}}, mirror=mirror, **options)

    def resume(self, *args):
        """The step, and the value."""
        return self.ckpt.resume(*args), int(self.tensor[0])

    def save(self, *steps, value=None, wait=True, **options):
        for step in steps:
            self.tensor.fill_(step if value is None else value)
            self.ckpt.save(step, **options)
            if wait:
                self.ckpt.wait()
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        self.ckpt.__exit__(*exc)


def manifest(mirror):
    return Mirror(open_store(mirror)).newest()


def steps_in(mirror):
    return [entry.step for entry in manifest(mirror).checkpoints]


def leftovers(mirror):
    newest = manifest(mirror)
    listed = [*newest.checkpoints, *newest.set_aside, *(each for file in newest.files.values() for each in file.pieces)]
    return set(open_store(mirror).names("data")) - {each.stored_as for each in listed}


def change(mirror, key, edit):
    """`edit` maps the bytes to others, or to None."""
    store = open_store(mirror)
    data = edit(store.read(key))
    store.delete(key)
    if data is not None:
        store.create(key, data)


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
