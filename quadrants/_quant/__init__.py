"""Quantised fields. Each keeps its elements in some bits of an ordinary field of words, which the user never sees."""
