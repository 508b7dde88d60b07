"""show the GPU, nvcc, libraries and cache, and what is missing"""

import argparse

from ..driver.environment import survey
from ..support.errors import Int8CudaError
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def main(args: argparse.Namespace) -> None:
    found, lacking = survey()
    common.print_table(("part", "found"), found.items())
    if lacking:
        raise Int8CudaError(found[lacking[0]].removeprefix("missing: "))
