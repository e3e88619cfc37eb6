"""Minari, RLDS and LeRobot datasets, in and out of replay. Their libraries load on use."""

from replaysvc.formats.common import Report
from replaysvc.formats.exporting import export_dataset
from replaysvc.formats.importing import import_dataset
from replaysvc.formats.starter import starter_file

__all__ = ["Report", "export_dataset", "import_dataset", "starter_file"]
