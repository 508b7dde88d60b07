"""The units of work that kernels do, each with its result in NumPy."""

from .attention import Attention
from .base import RANGE, Arrays, Problem, Spec
from .convolutions import DepthwiseConv2d, GroupedConv2d, JoinedConv2d
from .epilogue import Copy, Epilogue
from .heads import PrepareHeads
from .norm import Norm, Term
from .pixels import QuantizePixels
from .pool import MaxPool
from .product import Conv2d, Gemm, Product
from .program import Affine, Line, Operand, Program, Result
from .quantize import DynamicQuantize, FindRange
from .relative import RelativeScores
from .row_moves import MoveRows, PlaceTokens, QuantizeRows
from .tailed_gemms import HeadedGemm, NormedGemm
from .window import Part, Window

__all__ = [
    "RANGE",
    "Affine",
    "Arrays",
    "Attention",
    "Conv2d",
    "Copy",
    "DepthwiseConv2d",
    "DynamicQuantize",
    "Epilogue",
    "FindRange",
    "Gemm",
    "GroupedConv2d",
    "HeadedGemm",
    "JoinedConv2d",
    "Line",
    "MaxPool",
    "MoveRows",
    "Norm",
    "NormedGemm",
    "Operand",
    "Part",
    "PlaceTokens",
    "PrepareHeads",
    "Problem",
    "Product",
    "Program",
    "QuantizePixels",
    "QuantizeRows",
    "RelativeScores",
    "Result",
    "Spec",
    "Term",
    "Window",
]
