"""The native engine: compiles the IR to machine code. `docs/architecture.md` follows a program through it."""
