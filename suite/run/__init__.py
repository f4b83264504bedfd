"""Running cases: finding them, placing them on devices, and turning phases into results."""
