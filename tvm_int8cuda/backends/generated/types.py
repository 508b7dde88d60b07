"""How CUDA spells a Program's types."""

# Narrow integers are held in an int, and fp16 in a float.
REGISTERS = {
    "bool": "bool", "float16": "float", "float32": "float", "int64": "int64_t",
    **dict.fromkeys(("int8", "uint8", "int16", "uint16", "int32"), "int"),
}  # fmt: skip
STORED = {"bool": "bool", "float16": "__half", "float32": "float"} | {
    dtype: f"{dtype}_t" for dtype in REGISTERS if "int" in dtype
}
