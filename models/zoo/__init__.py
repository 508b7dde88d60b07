"""Ordinary models with seeded weights, exported and quantized as users do it. No network is needed.

python -m models.zoo OUT_DIR NAME [RECIPE ...] [--layers N] [--dynamo] [--opset N]
"""
