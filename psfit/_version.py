"""The version of psfit."""

__version__ = "0.1.0"
