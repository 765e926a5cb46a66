"""Python runs this as it starts. It loads the played CUDA around the import of torch, if there ever is one."""

import ctypes
import importlib.machinery
import importlib.util
import os
import sys


class TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        ctypes.CDLL(os.environ["DT_PLAYED_CUDA"])  # first, since torch asks only once whether there is CUDA
        super().exec_module(module)
        spec = importlib.machinery.PathFinder.find_spec("played_cuda_runtime", [os.path.dirname(__file__)])
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec is not None:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder)
