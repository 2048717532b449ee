"""Conversion of user data to arrays: readers, preprocessing and splits."""
