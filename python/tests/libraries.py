"""Skips the tests of a library that is not installed, without importing it."""

import importlib.util

import pytest


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"{module} is not installed")
