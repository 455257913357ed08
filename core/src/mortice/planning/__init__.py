"""Decides how a model is served on a device, from its config alone."""
