"""Stages that hand a model to other people and runtimes."""
