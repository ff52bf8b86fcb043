"""Readers for what agents and frameworks save, which is not a provider's request.

Each format is a module. They read plain JSON, so none needs its framework to be installed.
"""
