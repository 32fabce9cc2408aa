"""The counterpart of `ai_edge_litert.environment`.

Its settings configure LiteRT's plug-ins and logger. circlet has neither, so they are stored without effect.
"""

import enum
from dataclasses import dataclass
from typing import Self

from circlet.litert.errors import LiteRTValueError


class LogSeverity(enum.IntEnum):
    DEBUG = -1
    VERBOSE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3
    SILENT = 4


@dataclass(frozen=True)
class EnvironmentOptions:
    runtime_path: str | None = None
    compiler_plugin_path: str = ""
    dispatch_library_path: str = ""
    compiler_cache_dir: str = ""
    min_logger_severity: LogSeverity | None = None


class Environment:
    """Settings that several models can share. `Environment.create` returns one."""

    def __init__(self, options: EnvironmentOptions) -> None:
        self.options = options
        self.is_closed = False

    @classmethod
    def create(
        cls,
        options: EnvironmentOptions | str | None = None,
        *,
        runtime_path: str | None = None,
        compiler_plugin_path: str = "",
        dispatch_library_path: str = "",
        compiler_cache_dir: str = "",
        min_logger_severity: LogSeverity | None = None,
    ) -> Self:
        """Pass either `options` or its fields. A string in `options` stands for `runtime_path`."""
        if isinstance(options, str):
            if runtime_path is not None:
                raise LiteRTValueError("runtime_path was provided twice.")
            runtime_path, options = options, None
        fields = EnvironmentOptions(
            runtime_path, compiler_plugin_path, dispatch_library_path, compiler_cache_dir, min_logger_severity
        )
        if options and fields != EnvironmentOptions():
            raise LiteRTValueError("Pass either options or environment path shortcuts.")
        return cls(options or fields)

    def close(self) -> None:
        """Prevent the creation of further models. Existing ones keep working."""
        self.is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
