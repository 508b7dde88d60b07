"""From a fused graph to a compiled library, through either version of TVM."""
