"""Finds the norms in a traced program. Nothing here runs or changes the program."""
