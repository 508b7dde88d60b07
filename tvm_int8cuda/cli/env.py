"""show the GPU, nvcc, libraries and cache, and what is missing"""

import argparse

from ..driver.environment import survey
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def main(args: argparse.Namespace) -> None:
    common.print_table(("part", "found"), survey().items())
