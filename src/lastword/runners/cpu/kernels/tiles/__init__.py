"""The register tile: a few rows times one panel. All that depends on the processor is here."""

from lastword.runners.cpu.kernels.tiles.module import module_for

__all__ = ["module_for"]
