"""Stages that use a trained model."""
