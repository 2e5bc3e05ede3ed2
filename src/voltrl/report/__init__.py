"""From run folders to a page, figures and tables."""

from voltrl.report.writing import Report, write_report

__all__ = ["Report", "write_report"]
