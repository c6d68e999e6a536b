"""Parsing, with one kind of error."""

import ast
import sys
import warnings

import libcst as cst


def parse(code: str) -> cst.Module:
    try:
        return cst.parse_module(code)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        raise SyntaxError(str(getattr(error, "message", error)), ("", getattr(error, "raw_line", 1), 0, "")) from None


def check_syntax(code: str, may_be_newer: bool = True) -> bool:
    """Python's parser is the fast one, and is safe from deep nesting. libcst's also knows newer syntax.

    Returns whether the code has any.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # bad escapes in the user's strings are not ours to report
            tree = ast.parse(code)
        if sys.version_info < (3, 11):  # its parser takes any depth, which would crash libcst's
            ast.NodeVisitor().visit(tree)
    except SyntaxError as error:
        if not may_be_newer or "too many" in error.msg or "null bytes" in error.msg:
            raise
        try:
            parse(code)
        except SyntaxError:
            raise error from None
        return True
    return False
