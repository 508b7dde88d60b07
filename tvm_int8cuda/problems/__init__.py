"""The units of work that kernels do, each with its result in NumPy."""

from .attention import Attention
from .base import RANGE, Arrays, Problem, Spec
from .epilogue import Epilogue
from .heads import PrepareHeads
from .norm import Norm, Term
from .pool import MaxPool
from .product import Conv2d, Gemm, Product
from .quantize import DynamicQuantize, FindRange
from .row_moves import MoveRows, PlaceTokens, QuantizeRows
from .window import Window

__all__ = [
    "RANGE",
    "Arrays",
    "Attention",
    "Conv2d",
    "DynamicQuantize",
    "Epilogue",
    "FindRange",
    "Gemm",
    "MaxPool",
    "MoveRows",
    "Norm",
    "PlaceTokens",
    "PrepareHeads",
    "Problem",
    "Product",
    "QuantizeRows",
    "Spec",
    "Term",
    "Window",
]
