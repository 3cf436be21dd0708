"""Tensors whose memory is spread over ranks."""
