"""Write a Graph as standard ONNX. Quantization stays QuantizeLinear and DequantizeLinear nodes."""

from qnn.formats.onnx_export.writer import write_onnx

__all__ = ["write_onnx"]
