"""Turns a user's function and arguments, in any framework, into a `Case` of real arrays.

A *leaf* is one array, or other value, within the arguments. The chosen ones are differentiated.
"""
