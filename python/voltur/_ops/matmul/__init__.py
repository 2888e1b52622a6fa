"""Matmuls of bfloat16 and float32, on tensor cores that take only float16."""
