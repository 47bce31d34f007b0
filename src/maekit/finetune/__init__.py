"""Stages that train a classifier."""
