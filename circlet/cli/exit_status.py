"""The exit statuses of the `circlet` command."""

EXIT_CHECK_FAILED = 1  # `diff` found a difference, or `eval` skipped samples
EXIT_ERROR = 2
EXIT_SIGNAL_BASE = 128  # shells report termination by signal N as 128 + N
EXIT_INTERRUPTED = 130  # SIGINT
EXIT_BROKEN_PIPE = 141  # SIGPIPE
