"""The counterpart of `ai_edge_litert.options`, without the options of NPU vendors."""

from dataclasses import dataclass
from typing import Self

from circlet.litert.cpu_options import CpuKernelMode, CpuOptions
from circlet.litert.gpu_options import GpuOptions
from circlet.litert.hardware_accelerator import HardwareAccelerator

__all__ = ["CpuKernelMode", "CpuOptions", "GpuOptions", "HardwareAccelerator", "Options"]


@dataclass(init=False)
class Options:
    """The settings of one `CompiledModel`."""

    hardware_accelerators: HardwareAccelerator
    cpu_options: CpuOptions
    gpu_options: GpuOptions

    def __init__(
        self,
        hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU,
        cpu_options: CpuOptions | None = None,
        gpu_options: GpuOptions | None = None,
    ) -> None:
        self.hardware_accelerators = hardware_accelerators
        self.cpu_options = cpu_options or CpuOptions()
        self.gpu_options = gpu_options or GpuOptions()

    @classmethod
    def create(cls) -> Self:
        return cls()
