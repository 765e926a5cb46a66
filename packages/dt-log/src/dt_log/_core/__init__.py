"""Printing, ``Tee``, metrics, and writers for files. Every copy of the package needs this folder."""
