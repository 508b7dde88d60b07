"""The units of work that kernels do, each with its meaning in NumPy."""

from .attention import Attention
from .base import RANGE, Arrays, Problem, Spec
from .epilogue import Epilogue
from .norm import Norm, Term
from .pool import MaxPool
from .product import Conv2d, Gemm, Product, Window
from .quantize import DynamicQuantize, FindRange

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
    "Norm",
    "Problem",
    "Product",
    "Spec",
    "Term",
    "Window",
]
