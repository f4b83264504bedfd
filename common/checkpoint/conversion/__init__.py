"""Takes the model and its optimizer's state out of anyone's checkpoint. See docs/convert.md."""
