"""Writes the file of an exported model, which src/model reads."""
