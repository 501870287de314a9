"""Whole models: converting their layers, calibrating, reporting, and saving and loading them."""
