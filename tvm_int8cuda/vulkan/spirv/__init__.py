"""A lowered TIR kernel as a SPIR-V 1.3 compute shader."""
