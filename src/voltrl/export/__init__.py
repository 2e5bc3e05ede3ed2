"""Policies as `torch.export` programs and ONNX models."""

from voltrl.export.files import NotExportable, export_policy

__all__ = ["NotExportable", "export_policy"]
