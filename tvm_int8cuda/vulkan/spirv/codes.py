"""The numbers that the specifications of SPIR-V and of GLSL.std.450 give to names."""

from enum import IntEnum

MAGIC, VERSION = 0x07230203, 0x00010300

OPCODES = {
    "Extension": 10, "ExtInstImport": 11, "ExtInst": 12, "MemoryModel": 14, "EntryPoint": 15,
    "ExecutionMode": 16, "Capability": 17, "TypeVoid": 19, "TypeBool": 20, "TypeInt": 21,
    "TypeFloat": 22, "TypeVector": 23, "TypeArray": 28, "TypeRuntimeArray": 29, "TypeStruct": 30,
    "TypePointer": 32, "TypeFunction": 33, "ConstantTrue": 41, "ConstantFalse": 42, "Constant": 43,
    "Function": 54, "FunctionEnd": 56, "Variable": 59, "Load": 61, "Store": 62, "AccessChain": 65,
    "Decorate": 71, "MemberDecorate": 72, "CopyObject": 83, "ConvertFToU": 109, "ConvertFToS": 110,
    "ConvertSToF": 111, "ConvertUToF": 112, "UConvert": 113, "SConvert": 114, "FConvert": 115,
    "Bitcast": 124, "FNegate": 127, "IAdd": 128, "FAdd": 129, "ISub": 130, "FSub": 131, "IMul": 132,
    "FMul": 133, "UDiv": 134, "SDiv": 135, "FDiv": 136, "UMod": 137, "SRem": 138, "FRem": 140,
    "IsNan": 156, "LogicalEqual": 164, "LogicalNotEqual": 165, "LogicalOr": 166, "LogicalAnd": 167,
    "LogicalNot": 168, "Select": 169, "IEqual": 170, "INotEqual": 171, "UGreaterThan": 172,
    "SGreaterThan": 173, "UGreaterThanEqual": 174, "SGreaterThanEqual": 175, "ULessThan": 176,
    "SLessThan": 177, "ULessThanEqual": 178, "SLessThanEqual": 179, "FOrdEqual": 180,
    "FUnordNotEqual": 183, "FOrdLessThan": 184, "FOrdGreaterThan": 186, "FOrdLessThanEqual": 188,
    "FOrdGreaterThanEqual": 190, "ShiftRightLogical": 194, "ShiftRightArithmetic": 195,
    "ShiftLeftLogical": 196, "BitwiseOr": 197, "BitwiseXor": 198, "BitwiseAnd": 199, "Not": 200,
    "BitFieldSExtract": 202, "BitFieldUExtract": 203, "ControlBarrier": 224, "LoopMerge": 246,
    "SelectionMerge": 247, "Label": 248, "Branch": 249, "BranchConditional": 250, "Return": 253,
    "SDot": 4450, "UDot": 4451, "SUDot": 4452,
}  # fmt: skip
GLSL = {
    "RoundEven": 2, "Trunc": 3, "FAbs": 4, "FSign": 6, "Floor": 8, "Ceil": 9, "Sin": 13, "Cos": 14,
    "Tan": 15, "Asin": 16, "Acos": 17, "Atan": 18, "Sinh": 19, "Cosh": 20, "Tanh": 21, "Pow": 26,
    "Exp": 27, "Log": 28, "Exp2": 29, "Log2": 30, "Sqrt": 31, "UMin": 38, "SMin": 39, "UMax": 41,
    "SMax": 42, "Fma": 50, "NMin": 79, "NMax": 80,
}  # fmt: skip

GL_COMPUTE, LOCAL_SIZE = 5, 17  # an execution model, and an execution mode
LOGICAL, GLSL450 = 0, 1  # an addressing model, and a memory model
WORKGROUP_SCOPE, ACQUIRE_RELEASE_WORKGROUP = 2, 0x108
PACKED_BYTES = 0  # the format of a dot product's operands


class Storage(IntEnum):
    INPUT = 1
    WORKGROUP = 4
    FUNCTION = 7
    PUSH_CONSTANT = 9
    BUFFER = 12


class Decoration(IntEnum):
    BLOCK = 2
    ARRAY_STRIDE = 6
    BUILT_IN = 11
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35
    NO_CONTRACTION = 42


class BuiltIn(IntEnum):
    WORKGROUP_ID = 26
    LOCAL_INVOCATION_ID = 27


class Capability(IntEnum):
    SHADER = 1
    FLOAT16 = 9
    FLOAT64 = 10
    INT64 = 11
    INT16 = 22
    INT8 = 39
    BUFFER_16_BIT = 4433
    BUFFER_8_BIT = 4448
    DOT_OF_PACKED_BYTES = 6018
    DOT = 6019


EXTENSIONS = {
    Capability.BUFFER_8_BIT: "SPV_KHR_8bit_storage",
    Capability.DOT: "SPV_KHR_integer_dot_product",
}
