"""Converters from public downloads to the raw layout."""
