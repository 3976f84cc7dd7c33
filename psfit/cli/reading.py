"""The options that say how to read files."""

from argparse import Namespace
from dataclasses import fields

from psfit.io.readers.options import Reading


def reading_of(args: Namespace) -> Reading:
    """From those of its options that the subcommand has and that were given."""
    given = {field.name: getattr(args, field.name, None) for field in fields(Reading)}
    return Reading(**{name: value for name, value in given.items() if value not in (None, [])})
