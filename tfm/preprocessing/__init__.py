"""Batched forms of the libraries' column transforms, on any device."""
