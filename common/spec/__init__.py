"""What a run is, as frozen and validated data: layouts, recipes, phases and scenarios."""
