"""The counterpart of `ai_edge_litert.hardware_accelerator`."""

import enum


class HardwareAccelerator(enum.IntFlag):
    """The devices that a model may run on. circlet requires `CPU` to be one of them."""

    CPU = 1
    GPU = 2
    NPU = 4
