"""The units of work that kernels do, each with its result in NumPy."""

from .base import RANGE, Arrays, Problem, Spec
from .epilogue import Copy, Epilogue
from .kinds.attention import Attention
from .kinds.boxes import RoiAlign, Suppress
from .kinds.convolutions import DepthwiseConv2d, GroupedConv2d, JoinedConv2d
from .kinds.heads import PrepareHeads
from .kinds.norm import Norm, Term
from .kinds.pixels import QuantizePixels
from .kinds.pool import MaxPool
from .kinds.product import Conv2d, Gemm, Product
from .kinds.program import Affine, Line, Operand, Program, Result
from .kinds.projected_attention import ProjectedAttention
from .kinds.quantize import DynamicQuantize, FindRange
from .kinds.recurrence import Recurrence
from .kinds.relative import RelativeScores
from .kinds.row_moves import MoveRows, PlaceTokens, QuantizeRows
from .kinds.sample_grid import SampleGrid
from .kinds.selection import NonZero, Scatter, TopK
from .kinds.tailed_gemms import HeadedGemm, NormedGemm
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
    "NonZero",
    "Norm",
    "NormedGemm",
    "Operand",
    "Part",
    "PlaceTokens",
    "PrepareHeads",
    "Problem",
    "Product",
    "Program",
    "ProjectedAttention",
    "QuantizePixels",
    "QuantizeRows",
    "Recurrence",
    "RelativeScores",
    "Result",
    "RoiAlign",
    "SampleGrid",
    "Scatter",
    "Spec",
    "Suppress",
    "Term",
    "TopK",
    "Window",
]
