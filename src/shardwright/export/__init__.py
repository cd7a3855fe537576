"""A captured function as a folder of data, and back. docs/formats.md describes the format."""

from shardwright.export.folder import read_folder, write_folder
from shardwright.export.packing import pack
from shardwright.export.program import ExportedProgram

__all__ = ["ExportedProgram", "pack", "read_folder", "write_folder"]
