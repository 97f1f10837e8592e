"""Parses and prints a module of the standard library for ever, and writes a byte for each round."""

import ast
import inspect
import os
import textwrap

SOURCE: str = inspect.getsource(textwrap)
while True:
    ast.unparse(ast.parse(SOURCE))
    os.write(1, b".")
