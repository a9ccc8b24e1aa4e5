"""Turns a Python call, in any framework, into a program of arrays, and its results back."""
