"""Purity."""
