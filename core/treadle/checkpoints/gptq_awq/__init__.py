"""GPTQ, AWQ and compressed-tensors checkpoints."""
