"""What runs inside a rank. It may import only the standard library and NumPy."""
