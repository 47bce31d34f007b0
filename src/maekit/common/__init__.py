"""Errors, files, the console and random numbers, which every other package uses."""
