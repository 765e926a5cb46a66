"""The package's version, which each checkpoint records."""

__version__ = "0.4.0"
