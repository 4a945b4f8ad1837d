"""From a JAX function to an ONNX model. It knows nothing of policies."""
