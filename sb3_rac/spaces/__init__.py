"""Conversion between an env's spaces and the canonical form that networks and replay use."""
