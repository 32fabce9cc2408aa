"""Emits LLVM IR: one function for each kernel, and the fixed functions that call them."""
