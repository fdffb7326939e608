"""Small parts that every layer shares."""
