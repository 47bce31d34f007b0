"""Stages that learn from unlabelled images."""
