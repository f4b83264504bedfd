"""Results, and the forms in which people and CI systems read them."""
